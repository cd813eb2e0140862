#include "text/tokenizer/files/save.h"

#include <algorithm>

#include "base/error.h"
#include "text/tokenizer/files/added_words.h"
#include "text/tokenizer/files/convert.h"
#include "text/tokenizer/files/source.h"
#include "text/tokenizer/parts.h"
#include "text/tokenizer/unicode.h"

namespace graft::text {
namespace {

// A tokenizer's added tokens, to which the user's new tokens are added.
class Additions {
 public:
  explicit Additions(const std::shared_ptr<const TokenizerParts>& parts)
      : tokenizer_(parts), vocabulary_(parts->model.vocabulary()), added_(parts->added) {}

  void add_token(const std::string& text) {
    check(text);
    if (added_.find(text) == nullptr && !is_one_token(text)) {
      add({.content = text});
      new_words_.push_back(text);
    }
  }

  void add_special_token(const std::string& text) {
    check(text);
    const AddedToken* known = added_.find(text);
    AddedToken token = known != nullptr ? *known : AddedToken{.content = text};
    token.special = true;
    if (known == nullptr) new_pad_token_ = text;
    add(token);
  }

  // Makes the new tokens decode to the text that they were found in, and gives the members of tokenizer.json (`root`)
  // that must change for it.
  std::map<std::string, std::string> make_new_tokens_round_trip(const Node& root) {
    std::map<std::string, std::string> members;
    if (const std::optional<PrefixSteps> steps = prefix_steps_for(root, new_words_)) {
      members = {{"normalizer", steps->normalizer.dump()}, {"pre_tokenizer", steps->pre_tokenizer.dump()}};
      if (steps->was_in_pre_tokenizer) {
        for (const auto& [id, token] : std::map(added_.by_id())) set_normalized(token, false);
      }
      for (const std::string& word : new_words_) set_normalized(*added_.find(word), true);
    }
    std::vector<std::string> new_tokens = new_words_;
    if (!new_pad_token_.empty()) new_tokens.push_back(new_pad_token_);
    if (const std::optional<Json> decoder = decoder_for(root, new_tokens)) members["decoder"] = decoder->dump();
    return members;
  }

  const AddedVocabulary& added() const { return added_; }

 private:
  static void check(std::string_view text) {
    if (text.empty()) throw InputError("a token to add is empty; give its text, such as '<done>'");
    if (valid_utf8_size(text) < text.size()) throw InputError("the token {:?} is not valid UTF-8; convert it", text);
  }

  void set_normalized(AddedToken token, bool normalized) {
    token.normalized = normalized;
    added_.add(std::move(token), vocabulary_);
  }

  bool is_one_token(const std::string& text) const {
    const std::vector<int32_t> ids = tokenizer_.encode(text, Tokenizer::Specials::kNone).ids;
    return ids.size() == 1 && tokenizer_.decode(ids) == text;
  }

  // The `tokenizers` library gives an added token the id of the vocabulary entry with the same text, or else the number
  // of entries. Either id may belong to another token, which is refused here.
  void add(const AddedToken& token) {
    const std::string& text = token.content;
    const bool is_new = added_.find(text) == nullptr;
    const int32_t entry = vocabulary_.find(text);
    const int32_t id = added_.add(token, vocabulary_);
    if (is_new && entry != kNoToken && tokenizer_.decode({entry}) != text) {
      throw InputError("the token {:?} can't be added, as it is the vocabulary's name for {:?}; choose another text",
                       text, tokenizer_.decode({entry}));
    }
    if (is_new && entry == kNoToken && id < tokenizer_.size()) {
      throw InputError("the token {:?} can't be added, as the vocabulary's ids have gaps; fill them in tokenizer.json",
                       text);
    }
  }

  Tokenizer tokenizer_;
  const TokenTable& vocabulary_;
  AddedVocabulary added_;
  std::vector<std::string> new_words_;
  std::string new_pad_token_;
};

Json describe_post_processor(const TokenizerParts& parts) {
  const auto& [before, after] = parts.post_processor;
  if (before.empty() && after.empty()) return nullptr;
  Json special_tokens = Json::object();
  const auto append_text = [&](Json& items, const char* sequence, int type) {
    const auto append_tokens = [&](const std::vector<int32_t>& ids) {
      for (const int32_t id : ids) {
        const std::string& text = parts.added.find(id)->content;
        items.push_back({{"SpecialToken", {{"id", text}, {"type_id", type}}}});
        special_tokens[text] = {{"id", text}, {"ids", Json::array({id})}, {"tokens", Json::array({text})}};
      }
    };
    append_tokens(before);
    items.push_back({{"Sequence", {{"id", sequence}, {"type_id", type}}}});
    append_tokens(after);
  };
  Json single = Json::array();
  append_text(single, "A", 0);
  Json pair = single;
  append_text(pair, "B", 1);
  return {{"type", "TemplateProcessing"}, {"single", single}, {"pair", pair}, {"special_tokens", special_tokens}};
}

// Returns the text of the source's tokenizer.json, with `members` replacing its top-level members of those names.
std::string describe_tokenizer(const TokenizerSource& source, const TokenizerParts& parts, const AddedVocabulary& added,
                               std::map<std::string, std::string> members) {
  Json tokens = Json::array();
  for (const auto& [id, token] : added.by_id()) tokens.push_back(describe(token));
  // Padding would name the old pad token, and neither it nor truncation was applied in training.
  members.insert({{"added_tokens", tokens.dump()}, {"padding", "null"}, {"truncation", "null"}});
  if (source.is_converted || source.config.family == "GPTNeoX")
    members["post_processor"] = describe_post_processor(parts).dump();
  return source.root.dump_with(std::move(members));
}

// Tokens are named by their text, since added_tokens_decoder has their options.
void name_tokens(const TokenizerConfig& config, const AddedVocabulary& added, Json& entries) {
  const auto simplify = [](Json& token) {
    if (token.contains("content")) token = Json(token["content"]);
  };
  for (auto& [key, value] : entries.get_ref<Json::object_t&>()) {
    if (key.ends_with("_token")) simplify(value);
    if (key.ends_with("_special_tokens") && value.is_structured()) std::for_each(value.begin(), value.end(), simplify);
  }
  for (const auto& [role, token, is_default] : config.named_tokens) {
    if (is_default) entries[role] = added.find(token.content) != nullptr ? Json(token.content) : Json();
  }
}

Json describe_config(const TokenizerConfig& config, const AddedVocabulary& added) {
  Json entries = config.entries;
  // Any other class would make AutoTokenizer put its own normaliser and pre-tokenizer in place of the file's.
  entries["tokenizer_class"] = "PreTrainedTokenizerFast";
  entries.erase("auto_map");
  // The original class supplied these defaults, so they are now written out.
  entries.emplace("model_input_names", Json::array({"input_ids", "attention_mask"}));
  if (config.family == "Llama" || config.family == "Gemma") entries.emplace("padding_side", "left");
  name_tokens(config, added, entries);

  Json decoder = Json::object();
  for (const auto& [id, token] : added.by_id()) {
    Json options = describe(token);
    options.erase("id");
    decoder[std::to_string(id)] = std::move(options);
  }
  entries["added_tokens_decoder"] = std::move(decoder);
  return entries;
}

}  // namespace

SavedTokenizer save_tokenizer(const fs::path& folder, const std::vector<std::string>& tokens,
                              const std::string& pad_token, const std::vector<std::string>& special_tokens) {
  const TokenizerSource source = read_tokenizer_source(folder);
  const auto parts = std::make_shared<const TokenizerParts>(source);
  Additions additions(parts);
  for (const std::string& token : special_tokens) additions.add_special_token(token);
  for (const std::string& token : tokens) {
    if (token.empty() || token != pad_token) additions.add_token(token);
  }
  if (!pad_token.empty()) additions.add_special_token(pad_token);

  const std::map<std::string, std::string> members = additions.make_new_tokens_round_trip(source.root);
  SavedTokenizer saved{describe_tokenizer(source, *parts, additions.added(), members),
                       describe_config(source.config, additions.added())};
  if (!pad_token.empty()) saved.config["pad_token"] = pad_token;
  return saved;
}

}  // namespace graft::text
