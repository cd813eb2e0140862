#include "text/chat/chat_template.h"

#include <algorithm>

#include "base/error.h"
#include "text/chat/answers.h"
#include "text/chat/template_files.h"

namespace graft::text {
namespace {

Renderer::Tokens token_variables(const TemplateFiles& files, const Tokenizer& tokenizer) {
  Renderer::Tokens tokens;
  const auto add = [&](const std::string& name, const std::optional<std::string>& token) {
    const bool known = std::ranges::any_of(tokens, [&](const auto& entry) { return entry.first == name; });
    if (token && !known) tokens.emplace_back(name, jinja::Value::string(*token));
  };
  const SpecialTokens& special = tokenizer.special_tokens();
  add("bos_token", special.bos);
  add("eos_token", special.eos);
  add("pad_token", special.pad);
  add("unk_token", special.unk);
  for (const auto& [name, token] : files.tokens) add(name, token);
  return tokens;
}

Chat sample_chat(bool with_tools) {
  constexpr std::string_view kMessages = R"([
      {"role": "user", "content": "One"}, {"role": "assistant", "content": "Two"},
      {"role": "user", "content": "Three"}, {"role": "assistant", "content": "Four"}])";
  constexpr std::string_view kTools = R"([{"type": "function", "function": {"name": "wait", "description": "Waits.",
      "parameters": {"type": "object", "properties": {}, "required": []}}}])";
  return {parse_json(kMessages, "sample chat"), with_tools ? parse_json(kTools, "sample tools") : Json()};
}

// One of a model's named templates.
struct Variant {
  Variant(const TemplateSource& source, bool for_tools, const Renderer::Tokens& tokens, const Tokenizer& tokenizer)
      : renderer(jinja::Template(source.text, source.place), tokens) {
    // A template for tool use may be the only one, and still fail without tools.
    for (const bool with_tools : {for_tools, !for_tools}) {
      try {
        format = learn_turn_format(renderer, Conversation(sample_chat(with_tools)), tokenizer);
        return;
      } catch (const InputError& error) {
        if (why_no_format.empty()) why_no_format = error.what();  // The template may still serve for prompts.
      }
    }
  }

  Renderer renderer;
  std::optional<TurnFormat> format;
  std::string why_no_format;
};

}  // namespace

struct ChatTemplate::Parts {
  Parts(const TemplateFiles& files, const Tokenizer& tokenizer) {
    const Renderer::Tokens tokens = token_variables(files, tokenizer);
    if (files.standard) standard.emplace(*files.standard, false, tokens, tokenizer);
    if (files.tool_use) tool_use.emplace(*files.tool_use, true, tokens, tokenizer);
  }

  const Variant& choose(const Chat& chat) const {
    if (tool_use && !chat.tools.is_null()) return *tool_use;
    if (standard) return *standard;
    throw InputError("{}: the model has no template for a chat without tools; add chat_template.jinja",
                     tool_use->renderer.compiled().place());
  }

  std::optional<Variant> standard;
  std::optional<Variant> tool_use;
};

std::optional<ChatTemplate> ChatTemplate::load(const fs::path& model_folder, const Tokenizer& tokenizer) {
  const TemplateFiles files = read_template_files(model_folder);
  if (!files.standard && !files.tool_use) return std::nullopt;
  return ChatTemplate(std::make_shared<Parts>(files, tokenizer));
}

ChatTemplate::ChatTemplate(const std::string& source, const std::string& place, const Tokenizer& tokenizer)
    : parts_(std::make_shared<Parts>(TemplateFiles{.standard = TemplateSource{source, place}}, tokenizer)) {}

std::string ChatTemplate::render(const Chat& chat, bool add_generation_prompt) const {
  const Renderer& renderer = parts_->choose(chat).renderer;
  return renderer.render(Conversation(chat), chat.messages.size(), add_generation_prompt).text.release();
}

MarkedText ChatTemplate::render_marked(const Chat& chat) const {
  const Variant& variant = parts_->choose(chat);
  const Conversation conversation(chat);
  jinja::Rendering rendering = variant.renderer.render(conversation, chat.messages.size(), false);
  if (!variant.format) throw InputError("{} (found with a sample chat of four turns)", variant.why_no_format);
  std::vector<Span> answers = locate_answers(variant.renderer, *variant.format, conversation, rendering);
  std::vector<size_t> omitted = omitted_contents(conversation, rendering.text);
  return {std::move(rendering.text).release(), std::move(answers), std::move(omitted)};
}

std::optional<int32_t> ChatTemplate::end_of_turn() const {
  const Variant& variant = parts_->standard ? *parts_->standard : *parts_->tool_use;
  return variant.format ? variant.format->end_token : std::nullopt;
}

}  // namespace graft::text
