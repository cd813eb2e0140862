// Puts a tokenizer together from a model's folder.
#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "text/tokenizer/config.h"
#include "text/tokenizer/node.h"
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
    // The model has no row for a default token that its vocabulary lacks.
    if (is_default && known == nullptr && vocabulary.find(token.content) == kNoToken) continue;
    AddedToken special = known != nullptr ? *known : token;
    if (config.family == "Qwen2") special = {.content = token.content};  // This class drops the options.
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

// For a folder with no tokenizer.json.
PostProcessor post_processor_of(const TokenizerConfig& config, const AddedVocabulary& added) {
  const auto ids_of = [&](std::string_view role, bool wanted) {
    const AddedToken* token = token_in_role(role, config, added);
    return wanted && token != nullptr ? std::vector{token->id} : std::vector<int32_t>();
  };
  if (config.family == "Roberta") return {ids_of("cls_token", true), ids_of("sep_token", true)};
  return {ids_of("bos_token", config.add_bos_token), ids_of("eos_token", config.add_eos_token)};
}

}  // namespace

Tokenizer::Parts::Parts(const Node& root)
    : normalizer(root["normalizer"]),
      pre_tokenizer(root["pre_tokenizer"]),
      model(root["model"], pre_tokenizer.is_byte_level()),
      post_processor(read_post_processor(root["post_processor"])),
      decoder(root["decoder"]) {}

Tokenizer Tokenizer::load(const fs::path& model_folder) {
  const fs::path file = model_folder / "tokenizer.json";
  const bool has_file = fs::exists(file);
  if (!has_file && !(fs::exists(model_folder / "vocab.json") && fs::exists(model_folder / "merges.txt"))) {
    throw InputError("{}: has no tokenizer.json, nor vocab.json and merges.txt; {}", model_folder.string(),
                     fs::exists(model_folder / "tokenizer.model")
                         ? "tokenizer.model is not supported, so convert it with transformers' save_pretrained"
                         : "copy the model's tokenizer files there");
  }
  const TokenizerConfig config = read_tokenizer_config(model_folder);
  const Node root = has_file ? Node::parse(without_bom(MappedFile(file).bytes()), file.string())
                             : Node::parse(convert_vocab_and_merges(model_folder, config),
                                           (model_folder / "vocab.json").string() + " with merges.txt");

  auto parts = std::make_shared<Parts>(root);
  parts->added = collect_added_tokens(model_folder, root, config, parts->model.vocabulary());
  parts->raw_tokens = finder_of(parts->added, false, parts->normalizer);
  parts->normalized_tokens = finder_of(parts->added, true, parts->normalizer);
  parts->special_tokens = special_tokens_of(config, parts->added);
  if (!has_file) {
    parts->post_processor = post_processor_of(config, parts->added);
  } else if (config.family == "GPTNeoX") {
    parts->post_processor = {};  // transformers discards this class's post-processor.
  }
  for (const auto* ids : {&parts->post_processor.before, &parts->post_processor.after}) {
    for (const int32_t id : *ids) {
      if (id >= parts->size()) root["post_processor"].fail(fmt::format("adds the id {}, which no token has", id));
    }
  }

  Tokenizer tokenizer;
  tokenizer.parts_ = std::move(parts);
  return tokenizer;
}

}  // namespace graft::text
