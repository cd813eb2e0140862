// Puts a tokenizer together from a model's folder.
#include "text/tokenizer/files/load.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "text/tokenizer/files/save.h"
#include "text/tokenizer/files/source.h"
#include "text/tokenizer/parts.h"

namespace graft::text {
namespace {

std::vector<AddedToken> read_added_tokens(const Node& node) {
  std::vector<AddedToken> tokens;
  if (node.is_null()) return tokens;
  for (const Node& token : node.items()) {
    const bool special = token["special"].flag(false);
    tokens.push_back({.content = std::string(token["content"].string()),
                      .id = token["id"].index(),
                      .special = special,
                      .normalized = token["normalized"].flag(!special),
                      .single_word = token["single_word"].flag(false),
                      .lstrip = token["lstrip"].flag(false),
                      .rstrip = token["rstrip"].flag(false)});
  }
  return tokens;
}

AddedVocabulary collect_added_tokens(const fs::path& folder, const Node& root, const TokenizerConfig& config,
                                     const TokenTable& vocabulary) {
  AddedVocabulary added;
  bool warned = false;
  const auto add_numbered = [&](const AddedToken& token) {
    const int32_t id = added.add(token, vocabulary);
    if (id == token.id || id == kNoToken || std::exchange(warned, true)) return;
    log::warn("{}: the added token '{}' is listed with id {}, but gets {}, as in transformers: new ids leave no gaps",
              folder.string(), token.content, token.id, id);
  };
  for (const AddedToken& token : read_added_tokens(root["added_tokens"])) add_numbered(token);
  for (const AddedToken& token : config.added_tokens) {
    if (config.overrides_added_tokens || added.find(token.content) == nullptr) add_numbered(token);
  }
  for (const auto& [role, token, is_default] : config.named_tokens) {
    const AddedToken* known = added.find(token.content);
    // A default token that the vocabulary lacks is not added, because the model has no embedding for it.
    if (is_default && known == nullptr && vocabulary.find(token.content) == kNoToken) continue;
    AddedToken special = known != nullptr ? *known : token;
    // transformers' Qwen2 class resets the token's options.
    if (config.family == "Qwen2") special = {.content = token.content};
    special.special = true;
    added.add(std::move(special), vocabulary);
  }
  return added;
}

AddedTokenFinder finder_of(const AddedVocabulary& added, bool normalized, const Normalizer& normalizer) {
  std::vector<AddedToken> tokens;
  for (const auto& [id, token] : added.by_id()) {
    if (token.normalized != normalized) continue;
    tokens.push_back(token);
    Rewrites rewrites;
    if (normalized) tokens.back().content = normalizer.apply(Piece(token.content), rewrites).text();
  }
  return AddedTokenFinder(std::move(tokens));
}

const AddedToken* token_in_role(std::string_view role, const TokenizerConfig& config, const AddedVocabulary& added) {
  const auto named = std::ranges::find(config.named_tokens, role, &NamedToken::role);
  return named == config.named_tokens.end() ? nullptr : added.find(named->token.content);
}

SpecialTokens special_tokens_of(const TokenizerConfig& config, const AddedVocabulary& added) {
  const auto text_of = [&](std::string_view role) {
    const AddedToken* token = token_in_role(role, config, added);
    return token == nullptr ? std::nullopt : std::optional(token->content);
  };
  return {text_of("bos_token"), text_of("eos_token"), text_of("pad_token"), text_of("unk_token")};
}

// Derives the post-processor from the config, for a folder that has no tokenizer.json.
PostProcessor post_processor_of(const TokenizerConfig& config, const AddedVocabulary& added) {
  const auto ids_of = [&](std::string_view role, bool wanted) {
    const AddedToken* token = token_in_role(role, config, added);
    return wanted && token != nullptr ? std::vector{token->id} : std::vector<int32_t>();
  };
  if (config.family == "Roberta") return {ids_of("cls_token", true), ids_of("sep_token", true)};
  return {ids_of("bos_token", config.add_bos_token.value_or(false)),
          ids_of("eos_token", config.add_eos_token.value_or(false))};
}

}  // namespace

TokenizerParts::TokenizerParts(const TokenizerSource& source)
    : normalizer(source.root["normalizer"]),
      pre_tokenizer(source.root["pre_tokenizer"]),
      model(source.root["model"], pre_tokenizer.is_byte_level()),
      post_processor(read_post_processor(source.root["post_processor"])),
      decoder(source.root["decoder"]),
      added(collect_added_tokens(source.folder, source.root, source.config, model.vocabulary())),
      raw_tokens(finder_of(added, false, normalizer)),
      normalized_tokens(finder_of(added, true, normalizer)),
      special_tokens(special_tokens_of(source.config, added)) {
  if (source.is_converted) {
    post_processor = post_processor_of(source.config, added);
  } else if (source.config.family == "GPTNeoX") {
    post_processor = {};  // transformers discards this class's post-processor.
  }
  for (const auto* ids : {&post_processor.before, &post_processor.after}) {
    for (const int32_t id : *ids) {
      if (id >= size()) source.root["post_processor"].fail(fmt::format("adds the id {}, which no token has", id));
    }
  }
}

Tokenizer Tokenizer::load(const fs::path& model_folder) {
  return Tokenizer(std::make_shared<TokenizerParts>(read_tokenizer_source(model_folder)));
}

bool has_tokenizer(const fs::path& model_folder) { return find_vocabulary_file(model_folder).has_value(); }

std::string tokenizer_json(const fs::path& model_folder) {
  const fs::path file = model_folder / "tokenizer.json";
  if (fs::exists(file)) return std::string(without_bom(MappedFile(file).bytes()));
  return save_tokenizer(model_folder, {}, {}).tokenizer_json;
}

}  // namespace graft::text
