#include "text/chat/chatml.h"

namespace graft::text {
namespace {

constexpr std::string_view kChatMl = R"jinja({%- set has_system = messages and messages[0]['role'] == 'system' %}
{%- if has_system or tools or documents %}
  {{- '<|im_start|>system\n' }}
  {%- if has_system %}{{- messages[0]['content'] }}{%- endif %}
  {%- if documents %}
    {%- if has_system %}{{- '\n\n' }}{%- endif %}
    {{- '<documents>' }}
    {%- for document in documents %}{{- '\n' }}{{- document | tojson }}{%- endfor %}
    {{- '\n</documents>' }}
  {%- endif %}
  {%- if tools %}
    {%- if has_system or documents %}{{- '\n\n' }}{%- endif %}
    {{- 'You can call these functions:\n<tools>' }}
    {%- for tool in tools %}{{- '\n' }}{{- tool | tojson }}{%- endfor %}
    {{- '\n</tools>\nWrite each call as <tool_call>\n{"name": NAME, "arguments": ARGUMENTS}\n</tool_call>' }}
  {%- endif %}
  {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in (messages[1:] if has_system else messages) %}
  {{- '<|im_start|>' + message['role'] + '\n' }}
  {%- if message['reasoning_content'] %}
    {{- '<think>\n' + message['reasoning_content'] + '\n</think>\n\n' }}
  {%- endif %}
  {%- if message['role'] == 'tool' %}
    {{- '<tool_response>\n' + message['content'] + '\n</tool_response>' }}
  {%- elif message['content'] %}
    {{- message['content'] }}
  {%- endif %}
  {%- for call in message['tool_calls'] or [] %}
    {%- set arguments = call['function']['arguments'] %}
    {%- if message['content'] or not loop.first %}{{- '\n' }}{%- endif %}
    {{- '<tool_call>\n{"name": ' }}{{- call['function']['name'] | tojson }}{{- ', "arguments": ' }}
    {%- if arguments is string %}{{- arguments }}{%- else %}{{- arguments | tojson }}{%- endif %}
    {{- '}\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\n' }}{%- endif %}
)jinja";

}  // namespace

std::string chatml_template(const Tokenizer& tokenizer) {
  const std::optional<std::string>& bos = tokenizer.special_tokens().bos;
  const std::vector<int32_t> ids = tokenizer.encode("a", Tokenizer::Specials::kAutomatic).ids;
  const bool opens_with_bos = bos && !ids.empty() && tokenizer.find(*bos) == ids.front();
  return (opens_with_bos ? "{{- bos_token }}\n" : "") + std::string(kChatMl);
}

}  // namespace graft::text
