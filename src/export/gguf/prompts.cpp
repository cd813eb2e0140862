#include "export/gguf/prompts.h"

#include <algorithm>

#include "base/error.h"
#include "base/spelling.h"
#include "text/chat/chat_template.h"
#include "text/chat/template_files.h"

namespace graft::exporting::gguf {
namespace {

using text::Tokenizer;

std::optional<int32_t> id_of(const Tokenizer& tokenizer, const std::optional<std::string>& token) {
  return token ? tokenizer.find(*token) : std::nullopt;
}

std::vector<int32_t> plain_ids(const Tokenizer& tokenizer, std::string_view text) {
  return tokenizer.encode(text, Tokenizer::Specials::kNone).ids;
}

void set_id(Prompts& prompts, std::string_view role, int32_t id) {
  prompts.switches[fmt::format("tokenizer.ggml.{}_token_id", role)] = static_cast<uint32_t>(id);
}

// llama.cpp gives a template only bos_token and eos_token, so this prepends definitions of the other tokens that it
// uses.
std::optional<std::string> self_contained(const std::optional<text::TemplateSource>& source,
                                          const text::TemplateFiles& files) {
  if (!source) return std::nullopt;
  std::string definitions;
  for (const auto& [name, token] : files.tokens) {
    if (name == "bos_token" || name == "eos_token" || source->text.find(name) == std::string::npos) continue;
    definitions += fmt::format("{{% set {} = {} %}}\n", name, Json(token).dump());
  }
  return definitions + source->text;
}

std::string render_sample(const text::ChatTemplate& chat_template) {
  text::Chat chat;
  for (const char* role : {"user", "assistant", "user"}) chat.messages.push_back({{"role", role}, {"content", "a"}});
  try {
    return chat_template.render(chat, true);
  } catch (const InputError&) {  // Some templates insist on a system turn.
    chat.messages.insert(chat.messages.begin(), Json{{"role", "system"}, {"content", "a"}});
    return chat_template.render(chat, true);
  }
}

// llama.cpp stops at the tokens in these roles. The first is also the template's eos_token. The last three are meant
// for fill-in-the-middle, but they end a reply just as well.
void set_stops(Prompts& prompts, const Tokenizer& tokenizer, const std::vector<std::optional<int32_t>>& stops) {
  constexpr std::array kRoles{"eos", "eot", "eom", "fim_pad", "fim_sep", "fim_rep"};
  std::vector<int32_t> seen;
  for (const std::optional<int32_t>& id : stops) {
    if (!id || *id < 0 || *id >= tokenizer.size() || std::ranges::count(seen, *id) > 0) continue;
    if (seen.size() == kRoles.size()) {
      throw InputError(
          "a GGUF holds {} stop tokens, so llama.cpp wouldn't stop at '{}'; shorten eos_token_id in "
          "generation_config.json, or export {}",
          kRoles.size(), tokenizer.decode({*id}), spell("to", "merged"));
    }
    set_id(prompts, kRoles[seen.size()], *id);
    seen.push_back(*id);
  }
  // Without a BOS, llama.cpp would take some ordinary token for it.
  if (!seen.empty()) set_id(prompts, "bos", id_of(tokenizer, tokenizer.special_tokens().bos).value_or(seen[0]));
}

// llama.cpp adds BOS and EOS to chats and plain text alike, but in training a chat got only what its template wrote.
// Where the two conflict, the settings suit chats. When llama.cpp adds a BOS, it drops the template's own.
void set_automatic_tokens(Prompts& prompts, const Tokenizer& tokenizer) {
  const auto bos = id_of(tokenizer, tokenizer.special_tokens().bos);
  const std::vector<int32_t> ids = tokenizer.encode("a", Tokenizer::Specials::kAutomatic).ids;
  const bool is_chat = !prompts.sample.empty();
  const bool text_has_bos = !ids.empty() && ids.front() == bos;
  const bool text_has_eos = !ids.empty() && ids.back() == tokenizer.eos_id();
  const bool add_bos = text_has_bos && (!is_chat || prompts.sample.starts_with(*tokenizer.special_tokens().bos));
  const bool add_eos = text_has_eos && !is_chat;
  prompts.switches["tokenizer.ggml.add_bos_token"] = add_bos;
  prompts.switches["tokenizer.ggml.add_eos_token"] = add_eos;
  if (ids.size() != plain_ids(tokenizer, "a").size() + (add_bos ? 1 : 0) + (add_eos ? 1 : 0)) {
    prompts.warnings.push_back(fmt::format("llama.cpp won't add the tokens that make the plain text 'a' into '{}'{}",
                                           tokenizer.decode(ids), is_chat ? ", since chats would get them too" : ""));
  }
}

// For each stretch of ordinary text between added tokens, returns whether the tokenizer puts SentencePiece's space mark
// (U+2581) before it.
std::vector<bool> marked_stretches(const Tokenizer& tokenizer, std::string_view text) {
  const auto [ids, spans] = tokenizer.encode(text, Tokenizer::Specials::kNone);
  std::vector<bool> marked;
  for (size_t first = 0, end = 0; first < ids.size(); first = std::max(end, first + 1)) {
    std::vector<int32_t> stretch = {ids[first]};  // The first token is doubled, as decoding drops a leading space.
    for (end = first; end < ids.size() && !tokenizer.is_added(ids[end]); ++end) stretch.push_back(ids[end]);
    if (end == first) continue;
    const size_t length = tokenizer.decode(stretch).size() - tokenizer.decode({ids[first]}).size();
    marked.push_back(length > spans[end - 1].end - spans[first].begin);
  }
  return marked;
}

// Returns the first added token that isn't special and after which the tokenizer puts no space mark. The tokens that a
// user adds for training are of this kind.
std::optional<std::string> word_without_mark_after(const Tokenizer& tokenizer) {
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    if (!tokenizer.is_added(id) || tokenizer.is_special(id)) continue;
    std::string word = tokenizer.decode({id});
    if (marked_stretches(tokenizer, word + "a") == std::vector{false}) return word;
  }
  return std::nullopt;
}

// llama.cpp turns a space into the space mark. So if only a chat's first stretch gets a mark, the template can write
// it.
void open_templates_with_space(Prompts& prompts) {
  for (std::optional<std::string>* text : {&prompts.chat_template, &prompts.tool_template}) {
    if (*text) (*text)->insert(0, "{% if true %}{{ ' ' }}{% endif %}\n");  // Jinja drops a newline after a block tag.
  }
}

// llama.cpp puts the space mark before every stretch, or before none. Where they conflict, the setting suits chats.
void set_space_prefix(Prompts& prompts, const Tokenizer& tokenizer) {
  const std::vector<bool> plain = marked_stretches(tokenizer, "a" + tokenizer.special_tokens().eos.value_or("") + "a");
  std::vector<bool> chat = marked_stretches(tokenizer, prompts.sample);
  if (plain.empty()) return;
  if (chat.size() > 1 && chat.front() && std::ranges::count(chat, true) == 1 &&
      !tokenizer.is_added(plain_ids(tokenizer, prompts.sample).front())) {
    open_templates_with_space(prompts);
    chat.front() = false;
  }
  const bool add = chat.empty() ? plain.front() : chat.front();
  prompts.switches["tokenizer.ggml.add_space_prefix"] = add;
  const auto warn = [&](std::string_view what) {
    prompts.warnings.push_back(fmt::format("llama.cpp puts {} space {}", add ? "a" : "no", what));
  };
  prompts.spaces_differ_in_chats = std::ranges::count(chat, !add) > 0;
  if (plain.front() != add) {
    warn("before plain text, unlike this tokenizer; that keeps the ids of chats");
  } else if (chat.empty() && plain.back() != add) {
    warn("after each special token in a prompt, unlike this tokenizer");
  } else if (const std::optional<std::string> word = add ? word_without_mark_after(tokenizer) : std::nullopt) {
    warn(fmt::format("after the added token '{}' in a prompt, unlike this tokenizer", *word));
  }
}

}  // namespace

Prompts read_prompts(const fs::path& folder, const Tokenizer& tokenizer, std::span<const int32_t> stops) {
  const text::TemplateFiles files = text::read_template_files(folder);
  Prompts prompts{.chat_template = self_contained(files.standard, files),
                  .tool_template = self_contained(files.tool_use, files)};
  std::vector ordered_stops{tokenizer.eos_id()};
  if (files.standard) {
    const text::ChatTemplate chat_template = *text::ChatTemplate::load(folder, tokenizer);
    prompts.sample = render_sample(chat_template);
    ordered_stops.push_back(chat_template.end_of_turn());
  }
  ordered_stops.insert(ordered_stops.end(), stops.begin(), stops.end());
  set_stops(prompts, tokenizer, ordered_stops);
  set_automatic_tokens(prompts, tokenizer);
  set_space_prefix(prompts, tokenizer);
  return prompts;
}

}  // namespace graft::exporting::gguf
