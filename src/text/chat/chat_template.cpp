#include "text/chat/chat_template.h"

#include <algorithm>

#include "base/error.h"
#include "base/spelling.h"
#include "text/chat/answers.h"
#include "text/chat/coverage.h"
#include "text/chat/jinja/builtins.h"
#include "text/chat/template_defaults.h"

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
  if (!files.date.empty()) tokens.emplace_back(jinja::kClockName, jinja::clock_stopped_on(files.date));
  return tokens;
}

// One of a model's named templates: "default" or "tool_use".
struct Variant {
  Variant(TemplateSource given, bool for_tools, const Renderer::Tokens& tokens, const Tokenizer& tokenizer,
          const std::vector<int32_t>& model_stops)
      : source(std::move(given)),
        renderer(jinja::Template(source.text, source.place), tokens),
        format(learn_turn_format(renderer, source.text, for_tools, tokenizer, model_stops)),
        variables(renderer.compiled().names().read) {}

  bool reads(std::string_view variable) const { return variables.contains(variable); }

  void check_arguments(const Chat& chat) const {
    if (!chat.arguments.is_object()) return;
    for (const auto& [name, value] : chat.arguments.get_ref<const Json::object_t&>()) {
      if (name == "messages" || name == "tools" || name == "add_generation_prompt")
        throw InputError("{:?} can't be an argument of the chat template; leave it out of chat_template_kwargs", name);
      if (holds_text(value) && !reads(name) && name != "documents") {
        throw InputError("{}: the chat template has no argument {:?}; use another with {}, or train without with {}",
                         source.place, name, spell("chat-template"), spell("ignore-columns", "chat_template_kwargs"));
      }
    }
  }

  TemplateSource source;
  Renderer renderer;
  TurnFormat format;
  jinja::Names::Set variables;
};

}  // namespace

struct ChatTemplate::Parts {
  const Variant& choose(const Chat& chat) const {
    if (tool_use && !chat.tools.is_null()) return *tool_use;
    if (standard) return *standard;
    throw InputError("{}: the model has no template for a chat without tools; add chat_template.jinja",
                     tool_use->source.place);
  }

  std::optional<Variant> standard;
  std::optional<Variant> tool_use;
};

std::optional<ChatTemplate> ChatTemplate::load(const fs::path& model_folder, const Tokenizer& tokenizer,
                                               const std::vector<int32_t>& model_stops) {
  const TemplateFiles files = read_template_files(model_folder);
  if (files.empty()) return std::nullopt;
  return ChatTemplate(files, tokenizer, model_stops);
}

ChatTemplate::ChatTemplate(const TemplateFiles& files, const Tokenizer& tokenizer, std::vector<int32_t> model_stops) {
  if (const std::optional<int32_t> eos = tokenizer.eos_id()) model_stops.push_back(*eos);
  const Renderer::Tokens tokens = token_variables(files, tokenizer);
  auto parts = std::make_shared<Parts>();
  if (files.standard) parts->standard.emplace(*files.standard, false, tokens, tokenizer, model_stops);
  if (files.tool_use) parts->tool_use.emplace(*files.tool_use, true, tokens, tokenizer, model_stops);
  parts_ = std::move(parts);
}

ChatTemplate::ChatTemplate(const std::string& source, const std::string& place, const Tokenizer& tokenizer)
    : ChatTemplate(TemplateFiles{.standard = TemplateSource{source, place}}, tokenizer) {}

std::string ChatTemplate::render(const Chat& chat, bool add_generation_prompt) const {
  const Renderer& renderer = parts_->choose(chat).renderer;
  return renderer.render(Conversation(chat), chat.messages.size(), add_generation_prompt).text.release();
}

std::string ChatTemplate::prompt(Chat chat) const {
  const Variant& variant = parts_->choose(chat);
  variant.check_arguments(chat);
  chat = restyled(std::move(chat), variant.format.style);
  const Conversation conversation(chat);
  jinja::Text text = variant.renderer.render(conversation, chat.messages.size(), true).text;

  // A template may drop earlier rounds, as it did in training, but not the messages from the last user turn on.
  size_t round = chat.messages.size() - 1;
  while (round > 0 && !has_role(chat.messages[round], "user")) --round;
  Coverage coverage(chat, conversation, variant.source.place);
  coverage.add(text);
  coverage.require(round, chat.messages.size());
  return std::move(text).release();
}

TrainingText ChatTemplate::training_text(Chat chat, const std::vector<AnswerMask>& masks) const {
  const Variant& variant = parts_->choose(chat);
  variant.check_arguments(chat);
  try {
    return find_answers(variant.renderer, variant.format, restyled(std::move(chat), variant.format.style), masks);
  } catch (const InputError& error) {
    if (std::string_view(error.what()).find(spell("chat-template")) != std::string_view::npos) throw;
    // The template itself has refused the chat.
    throw InputError("{} ({} takes any chat)", error.what(), spell("chat-template", "chatml"));
  }
}

std::optional<int32_t> ChatTemplate::end_of_turn() const {
  const auto& token = (parts_->standard ? *parts_->standard : *parts_->tool_use).format.end_of_answer;
  return token ? std::optional(token->id) : std::nullopt;
}

std::vector<int32_t> ChatTemplate::stop_tokens() const {
  std::vector<int32_t> ids;
  for (const std::optional<Variant>* variant : {&parts_->standard, &parts_->tool_use}) {
    if (!*variant) continue;
    for (const StopToken& stop : (*variant)->format.stops) ids.push_back(stop.id);
  }
  return ids;
}

ReplySyntax ChatTemplate::reply_syntax(bool with_tools) const {
  const Variant& variant =
      (with_tools && parts_->tool_use) || !parts_->standard ? *parts_->tool_use : *parts_->standard;
  const auto render = [&](const Chat& chat) -> std::optional<std::string> {
    try {
      std::string answer = find_answers(variant.renderer, variant.format, restyled(chat, variant.format.style),
                                        std::vector<AnswerMask>(1))
                               .exchanges.at(0)
                               .answer;
      const auto stop = std::ranges::find_if(variant.format.stops,
                                             [&](const StopToken& each) { return answer.ends_with(each.text); });
      if (stop != variant.format.stops.end()) answer.resize(answer.size() - stop->text.size());
      return answer;
    } catch (const InputError&) {
      return std::nullopt;
    }
  };
  ReplySyntax syntax = learn_reply_syntax(render, variant.format.reasoning, variant.format.reasoning_switch);
  if (!with_tools) syntax.calls.clear();
  return syntax;
}

bool ChatTemplate::reads(std::string_view variable) const {
  return (parts_->standard && parts_->standard->reads(variable)) ||
         (parts_->tool_use && parts_->tool_use->reads(variable));
}

TemplateFiles ChatTemplate::with_defaults(const std::string& system, const Json& arguments) const {
  const auto changed = [&](const std::optional<Variant>& variant) -> std::optional<TemplateSource> {
    if (!variant) return std::nullopt;
    return TemplateSource{add_defaults(variant->source.text, variant->format.style, system, arguments),
                          variant->source.place};
  };
  return {changed(parts_->standard), changed(parts_->tool_use)};
}

}  // namespace graft::text
