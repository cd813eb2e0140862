#include <algorithm>
#include <array>

#include "hub/listing.h"
#include "hub/selection.h"

namespace graft::hub {
namespace {

constexpr auto kSmallFiles = std::to_array<std::string_view>({
    "adapter_config.json",
    "added_tokens.json",
    "added_tokens_info.json",
    "run.yaml",  // It says whether an adapter was trained on NF4.
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
});
constexpr std::string_view kOriginalVocabulary = "original/tokenizer.model";  // Llama 3's tiktoken file is here.

bool has(const Contents& contents, std::string_view path) { return std::ranges::binary_search(contents.paths, path); }

bool has_vocabulary(const Contents& contents) {
  return has(contents, "tokenizer.json") || has(contents, "tokenizer.model") ||
         (has(contents, "vocab.json") && has(contents, "merges.txt"));
}

std::vector<std::string> gguf_files(const Contents& contents) {
  std::vector<std::string> found;
  std::ranges::copy_if(contents.paths, std::back_inserter(found),
                       [](const std::string& path) { return path.ends_with(".gguf"); });
  return found;
}

bool has_weights(const Contents& contents) {
  return std::ranges::any_of(
      contents.paths, [](const std::string& path) { return path.ends_with(".safetensors") || path.ends_with(".bin"); });
}

bool is_small_file(std::string_view path) {
  return std::ranges::find(kSmallFiles, path) != kSmallFiles.end() ||
         (path.starts_with("additional_chat_templates/") && path.ends_with(".jinja"));
}

std::vector<std::string> shards_of(const Address& address, const Contents& contents, const std::string& index) {
  const auto names = parse_shard_names(contents.read(index));
  if (!names || names->empty()) throw InputError("{}: {} names no shards. Try another revision", address.uri(), index);
  for (const std::string& name : *names) {
    if (!has(contents, name)) throw InputError("{}: lacks {:?}, which {} names", address.uri(), name, index);
  }
  return {names->begin(), names->end()};
}

// Returns the file `name`, or else its index and the shards that the index names, or else nothing.
std::vector<std::string> whole_or_shards(const Address& address, const Contents& contents, const std::string& name) {
  const std::string index = name + ".index.json";
  if (has(contents, name)) return {name};
  if (!has(contents, index)) return {};
  std::vector<std::string> paths = shards_of(address, contents, index);
  paths.push_back(index);
  return paths;
}

// A .bin file is fetched only where there are no safetensors in its place.
std::vector<std::string> weight_files(const Address& address, const Contents& contents) {
  std::vector<std::string> paths = whole_or_shards(address, contents, "model.safetensors");
  for (const char* adapter : {"adapter_model.safetensors", "adapter_model.bin"}) {
    if (!has(contents, adapter)) continue;
    paths.emplace_back(adapter);
    break;
  }
  if (paths.empty()) paths = whole_or_shards(address, contents, "pytorch_model.bin");
  if (!paths.empty()) return paths;
  throw InputError(
      "{}: has no weights at its top level: model.safetensors, pytorch_model.bin, an index of their shards, "
      "adapter_model.safetensors or adapter_model.bin",
      address.uri());
}

// Without a listing, a file that the cache lacks may not exist on the hub either. So only the files that every model
// has are required.
void check_unlisted(const Address& address, const Contents& contents, ModelFiles files) {
  if (has(contents, "adapter_config.json")) return;
  if (files == ModelFiles::kAll && !has(contents, "config.json")) {
    throw InputError("{}: lacks config.json", address.uri());
  }
  const bool is_configured = has_vocabulary(contents) && has(contents, "tokenizer_config.json");
  if (!is_configured && (has_vocabulary(contents) || !has(contents, kOriginalVocabulary))) {
    throw InputError("{}: lacks its tokenizer", address.uri());
  }
}

}  // namespace

Selection select_model_files(const Address& address, const Contents& contents, ModelFiles files) {
  if (!address.path.empty()) {  // A GGUF file holds the config and the tokenizer too.
    if (has(contents, address.path)) return {{address.path}};
    throw InputError("{}: lacks {}. Its GGUF files: {}", address.uri(), address.path, a_few(gguf_files(contents)));
  }
  if (const std::vector<std::string> found = gguf_files(contents);
      !found.empty() && contents.listed && !has_weights(contents)) {
    throw InputError("{}: has only GGUF files. Name one, as in {}/{}", address.uri(), address.uri(), found[0]);
  }
  Selection selection;
  std::ranges::copy_if(contents.paths, std::back_inserter(selection.paths), is_small_file);
  if (!has_vocabulary(contents) && has(contents, kOriginalVocabulary))
    selection.paths.emplace_back(kOriginalVocabulary);
  if (selection.paths.empty()) {
    throw InputError("{}: has no config.json, adapter_config.json or tokenizer. Name a model in transformers' format",
                     address.uri());
  }
  if (files == ModelFiles::kAll) {
    std::ranges::move(weight_files(address, contents), std::back_inserter(selection.paths));
  }
  if (!contents.listed) {
    check_unlisted(address, contents, files);
    selection.note = "the cache has no list of its files, so optional ones, such as a chat template, may be missing";
  }
  return selection;
}

Selection select_model_copy(const Address& address, const Contents& contents, ModelFiles files) {
  Selection selection = select_model_files(address, contents, files);
  if (has_vocabulary(contents) && has(contents, kOriginalVocabulary)) selection.paths.emplace_back(kOriginalVocabulary);
  return selection;
}

}  // namespace graft::hub
