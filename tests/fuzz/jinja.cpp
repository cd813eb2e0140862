// An input is a chat template.
#include "fuzz/target.h"
#include "text/chat/chat_template.h"

namespace graft::fuzz {
namespace {

constexpr std::string_view kMessages = R"([
    {"role": "system", "content": " \u3000Héllo, ΣΑΣ straße 🙂\n"}, {"role": "user", "content": "a,b\r\n\nc <&>"},
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {"x": [1, 2.5]}}}]},
    {"role": "tool", "content": [{"type": "text", "text": "7"}]},
    {"role": "assistant", "content": "<think>x</think> b "}])";
constexpr std::string_view kTools = R"([{"type": "function", "function": {"name": "f", "parameters": null}}])";

std::vector<std::string> jinja_seeds() {
  std::vector<std::string> seeds = split(R"seed({% for m in messages %}<go>{{ m.role }}
{{ m.content }}{{ m.tool_calls | tojson(indent=2) if m.tool_calls }}<end>
{% endfor %}{% if add_generation_prompt %}<go>assistant
{% endif %}
@@
{%- for m in messages if m.content is string -%}<go>{{ m['role'] }}
{% if m.role == 'assistant' %}{% generation %}{{ m.content.split('</think>')[-1] | trim }}{% endgeneration %}
{%- elif loop.first %}{{ m.content }}{% else %}{{ loop.cycle(1, 2) }}{% endif %}{{ eos_token }}{% else %}.{% endfor %}
@@
{% macro f(a, b='\u00e9') %}{{ a ~ b }}{{ f(a - 1) if a }}{% endmacro %}{# c #}{{ f(2, b=1) }}{% raw %}{{{% endraw %}
@@
{% set s = namespace(n=1.5e1) %}{% for k, v in {'a': 1, 2: (3,)}.items() %}{% set s.n = [s.n, loop, v] %}
{% if loop.last %}{% break %}{% endif %}{% continue %}{% endfor %}{% set t | upper %}{{ s.n[2] }}{% endset %}{{ t }}
@@
{% filter lower %}{{ strftime_now('%d %b %Y') }}{% endfilter %}{{ dict({'a': 1}, **{'b': none}) | dictsort }})seed");
  for (const char* expression :
       {"1 + 2 * 3 - 4 / 8, 7 // -2, 9223372036854775807 % 5, 2 ** 62, -2.5 ** 2, 1 < 2 <= 2, not 1 or 2 and 3",
        "s[1:-1:2], s[::-1], s[3], 'a' in s, s * 2, [1] * 3 + [2], range(1, 9, 2)[1:] | list, s not in {}",
        "'%s %d %r %%' % (s, 1, 2.5), '{} {x}'.format(1, x=s), '%s' | format(s)",
        "s | replace('l', 'L', 1) | indent(2, true) | title | capitalize | e | safe + '<'",
        "'1.5' | float | round(1), '12' | int(0), -3 | abs, x | default(1), s | length",
        "s.rsplit(' ', 1), s.strip('H'), s.find('l'), s.partition(','), s.splitlines(), s.count('l')",
        "s.startswith(('a', 'b')), s.removeprefix(' '), s.isupper(), '-'.join(s), s.rindex('l')",
        "messages | selectattr('role', 'eq', 'user') | map(attribute='content') | map('upper') | join(', ')",
        "[3, 1, 1.0] | sort(reverse=true) | unique | reject('odd') | list, [1, 2] | sum, s | max, s | reverse",
        "tools | first | tojson(sort_keys=true, separators=(',', ':')), tools[0].get('x', 1), [1].index(1)",
        "4 is divisibleby 2, s is not mapping, s is sameas s, 1 is in [1], '\\x41\\101\\U0001F642' 'b'"}) {
    seeds.push_back(std::string("{% set s = messages[0].content %}{{ ") + expression + " }}");
  }
  return seeds;
}

constexpr std::string_view kJinjaWords =
    "{{ }} {% %} {#- -#} +%} for endfor in if elif else endif set endset macro endmacro filter endfilter generation "
    "endgeneration raw endraw break continue not and or is none true messages tools .content .role loop .index0 "
    ".revindex .previtem .nextitem .length .cycle( dict( namespace( range( raise_exception( strftime_now( |abs "
    "|capitalize |default( |escape |float |format( |indent( |int( |lower |replace( |round( |safe |string |title "
    "|tojson( |trim( |upper |count |dictsort( |first |items |join( |last |list |map( |max |min |reject( |rejectattr( "
    "|reverse |select( |selectattr( |sort( |sum( |unique .count( .endswith( .find( .format( .index( .isspace() .join( "
    ".lstrip( .partition( .removesuffix( .replace( .rfind( .rpartition( .rsplit( .rstrip( .split( .splitlines( .copy() "
    ".get( .items() .keys() .values() attribute= indent= boolean callable defined divisibleby even iterable lessthan "
    "mapping number sameas sequence ** // [::-1] 9223372036854775807 (-9223372036854775807-1) 99999 1e308 'nan' "
    "\\u \\U \\x %r {0} <go> <end>";

}  // namespace

Target jinja(const fs::path& scratch) {
  put_chat_files(scratch);
  const auto run = [tokenizer = text::Tokenizer::load(scratch),
                    chat = text::Chat{parse_json(kMessages, ""), parse_json(kTools, "")}](std::string_view bytes) {
    const text::ChatTemplate compiled(std::string(bytes), "template", tokenizer);
    compiled.render(chat, true);
    may_refuse([&] {
      for (const text::Exchange& exchange : compiled.training_text(chat, {{}, {}}).exchanges) {
        for (const text::Span& span : exchange.untrained)
          require(span.begin <= span.end && span.end <= exchange.answer.size(), "masks within the answer");
      }
    });
  };
  return {run, jinja_seeds(), split(kJinjaWords, " ")};
}

}  // namespace graft::fuzz
