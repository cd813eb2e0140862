#include "text/tokenizer/files/source.h"

#include "base/error.h"
#include "text/tokenizer/files/convert.h"

namespace graft::text {
namespace {

// A tokenizer.model is either a SentencePiece model or a list of tiktoken ranks.
std::string convert_tokenizer_model(const fs::path& path, TokenizerConfig& config) {
  const std::string bytes = read_file(path);
  try {
    if (bytes.starts_with("version https://git-lfs")) throw InputError("is a Git LFS pointer; run git lfs pull");
    // Every family that ships this file was trained with BOS.
    config.add_bos_token = config.add_bos_token.value_or(true);
    return is_tiktoken(bytes) ? convert_tiktoken(bytes, config) : convert_sentencepiece(bytes, config);
  } catch (const InputError& error) {
    throw InputError("{}: {}", path.string(), error.what());
  }
}

// fix_mistral_regex makes transformers put Mistral's own pattern first. A file that it saved afterwards has it already.
void check_mistral_pattern(const Node& root) {
  constexpr std::string_view kTekkenWords =
      R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|)"
      R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|)"
      R"(\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const Node node = root["pre_tokenizer"];
  const auto steps =
      node.is_null() || node["pretokenizers"].is_null() ? std::vector<Node>() : node["pretokenizers"].items();
  if (!steps.empty() && !steps[0]["pattern"].is_null() && steps[0]["pattern"]["Regex"].string("") == kTekkenWords)
    return;
  node.fail(
      "lacks the pattern that fix_mistral_regex in tokenizer_config.json asks for; set that to false, or load and save "
      "the tokenizer with transformers");
}

Node read_root(const fs::path& file, TokenizerConfig& config) {
  if (file.filename() == "tokenizer.json") return Node::parse(without_bom(MappedFile(file).bytes()), file.string());
  if (file.filename() == "tokenizer.model") return Node::parse(convert_tokenizer_model(file, config), file.string());
  return Node::parse(convert_vocab_and_merges(file.parent_path(), config), file.string() + " with merges.txt");
}

}  // namespace

std::optional<fs::path> find_vocabulary_file(const fs::path& folder) {
  for (const std::string_view name : {"tokenizer.json", "vocab.json", "tokenizer.model", "original/tokenizer.model"}) {
    if (fs::exists(folder / name) && (name != "vocab.json" || fs::exists(folder / "merges.txt"))) return folder / name;
  }
  return std::nullopt;
}

TokenizerSource read_tokenizer_source(const fs::path& folder) {
  const std::optional<fs::path> file = find_vocabulary_file(folder);
  if (!file) {
    throw InputError(
        "{}: has no tokenizer.json, tokenizer.model, or vocab.json and merges.txt; copy the model's tokenizer files "
        "there",
        folder.string());
  }
  TokenizerConfig config = read_tokenizer_config(folder);
  Node root = read_root(*file, config);
  if (config.fix_mistral_regex) check_mistral_pattern(root);
  return {folder, std::move(config), std::move(root), file->filename() != "tokenizer.json"};
}

}  // namespace graft::text
