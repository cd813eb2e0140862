#include "text/tokenizer/files/config.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/error.h"

namespace graft::text {
namespace {

constexpr std::array<std::string_view, 7> kRoles{"bos_token", "eos_token", "unk_token", "sep_token",
                                                 "pad_token", "cls_token", "mask_token"};

// A tokenizer class of transformers: the model types that get it when no class is named, and its default tokens.
struct Family {
  std::string_view name;
  std::array<std::string_view, 7> model_types;
  std::array<std::string_view, kRoles.size()> defaults;
};

constexpr std::string_view kEndOfText = "<|endoftext|>";
constexpr auto kFamilies = std::to_array<Family>({
    {"GPT2", {"gpt2", "gpt_neo", "gptj", "opt", "phi", "starcoder2"}, {kEndOfText, kEndOfText, kEndOfText}},
    {"GPTNeoX", {"gpt_neox", "olmo", "olmoe"}, {kEndOfText, kEndOfText, kEndOfText, "", "<|padding|>"}},
    {"Qwen2",
     {"qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_vl"},
     {"", kEndOfText, kEndOfText, "", kEndOfText}},
    {"Qwen3_5", {"qwen3_5", "qwen3_5_text"}, {"", kEndOfText, kEndOfText, "", kEndOfText}},
    {"Llama", {}, {"<s>", "</s>", "<unk>"}},
    {"Gemma", {"gemma", "gemma2", "gemma3", "gemma3_text"}, {"<bos>", "<eos>", "<unk>", "", "<pad>", "", "<mask>"}},
    {"Roberta", {"roberta"}, {"<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"}},
});

// Returns an empty object if the file doesn't exist.
Json read_object(const fs::path& path) {
  if (!fs::exists(path)) return Json::object();
  Json value = read_json(path);
  if (!value.is_object()) throw InputError("{}: must be a JSON object", path.string());
  return value;
}

template <class T>
T member(const Json& object, const char* key, T fallback) {
  const auto value = object.find(key);
  if (value == object.end() || value->is_null()) return fallback;
  if (value->type() != Json(fallback).type()) throw InputError("{} must be a {}", key, Json(fallback).type_name());
  return value->get<T>();
}

std::string read_family(const Json& config, const fs::path& folder) {
  std::string name = member(config, "tokenizer_class", std::string());
  if (name.empty()) {
    const Json model = read_object(folder / "config.json");
    const std::string model_type = member(model, "model_type", std::string());
    name = member(model, "tokenizer_class", std::string());
    for (const Family& family : kFamilies) {
      if (name.empty() && !model_type.empty() && std::ranges::count(family.model_types, model_type) > 0) {
        name = family.name;
      }
    }
  }
  const size_t suffix = name.find("Tokenizer");
  return suffix == 0 ? name : name.substr(0, suffix);
}

// A token is written as its text or as an object.
AddedToken read_token(const Json& value, std::string_view key, bool special) {
  if (value.is_string()) return {.content = value.get<std::string>(), .special = special, .normalized = !special};
  if (!value.contains("content")) throw InputError("{} must be a string, or an object with a content", key);
  special = special || member(value, "special", false);
  return {.content = member(value, "content", std::string()),
          .special = special,
          .normalized = member(value, "normalized", !special),
          .single_word = member(value, "single_word", false),
          .lstrip = member(value, "lstrip", false),
          .rstrip = member(value, "rstrip", false)};
}

std::vector<NamedToken> read_named_tokens(const Json& config, std::string_view family_name) {
  std::vector<NamedToken> tokens;
  const auto* family = std::ranges::find(kFamilies, family_name, &Family::name);
  for (size_t index = 0; index < kRoles.size(); ++index) {
    const std::string role(kRoles[index]);
    if (config.contains(role)) {
      if (!config[role].is_null()) tokens.push_back({role, read_token(config[role], role, true)});
    } else if (family != kFamilies.end() && !family->defaults[index].empty()) {
      tokens.push_back({role, {.content = std::string(family->defaults[index]), .special = true}, true});
    }
  }
  for (const auto& [key, value] : config.items()) {  // A model may define further roles, such as image_token.
    if (key.ends_with("_token") && value.is_string() && std::ranges::count(kRoles, key) == 0) {
      tokens.push_back({key, read_token(value, key, true)});
    }
  }
  for (const char* key : {"extra_special_tokens", "additional_special_tokens"}) {
    if (!config.contains(key)) continue;
    for (const Json& value : config[key]) tokens.push_back({"", read_token(value, key, true)});
  }
  return tokens;
}

std::vector<AddedToken> read_added_tokens_decoder(const Json& config) {
  std::vector<AddedToken> tokens;
  const Json decoder = member(config, "added_tokens_decoder", Json::object());
  for (const auto& [id, value] : decoder.items()) {
    AddedToken& token = tokens.emplace_back(read_token(value, "each of added_tokens_decoder", false));
    if (std::from_chars(id.data(), id.data() + id.size(), token.id).ec != std::errc()) {
      throw InputError("added_tokens_decoder has the key '{}', which is not an id", id);
    }
  }
  return tokens;
}

std::vector<AddedToken> read_added_tokens_file(const fs::path& path, const std::vector<NamedToken>& named_tokens) {
  std::vector<AddedToken> tokens;
  const Json ids = read_object(path);
  for (const auto& entry : ids.items()) {
    const std::string& content = entry.key();
    if (!entry.value().is_number_unsigned()) throw InputError("{}: '{}' needs an id", path.string(), content);
    const bool special =
        std::ranges::any_of(named_tokens, [&](const NamedToken& named) { return named.token.content == content; });
    tokens.push_back({.content = content, .id = entry.value(), .special = special, .normalized = !special});
  }
  return tokens;
}

std::optional<bool> optional_flag(const Json& config, const char* key) {
  if (config.value(key, Json()).is_null()) return std::nullopt;
  return member(config, key, false);
}

}  // namespace

void TokenizerConfig::suggest(const std::string& role, const std::string& content) {
  if (entries.contains(role)) return;
  std::erase_if(named_tokens, [&](const NamedToken& named) { return named.role == role; });
  named_tokens.push_back({role, {.content = content, .special = true}, true});
}

TokenizerConfig read_tokenizer_config(const fs::path& folder) {
  Json config = read_object(folder / "tokenizer_config.json");
  TokenizerConfig result;
  // With added_tokens_decoder, transformers ignores special_tokens_map.json and added_tokens.json.
  result.overrides_added_tokens = config.contains("added_tokens_decoder");
  if (!result.overrides_added_tokens) config.update(read_object(folder / "special_tokens_map.json"));
  try {
    if (member(config, "split_special_tokens", false))
      throw InputError("split_special_tokens is not supported; set it to false");
    result.fix_mistral_regex = member(config, "fix_mistral_regex", false);
    result.family = read_family(config, folder);
    result.named_tokens = read_named_tokens(config, result.family);
    result.added_tokens = result.overrides_added_tokens
                              ? read_added_tokens_decoder(config)
                              : read_added_tokens_file(folder / "added_tokens.json", result.named_tokens);
    result.add_bos_token = optional_flag(config, "add_bos_token");
    result.add_eos_token = optional_flag(config, "add_eos_token");
    result.add_prefix_space = optional_flag(config, "add_prefix_space");
    result.legacy = optional_flag(config, "legacy");
  } catch (const InputError& error) {
    throw InputError("{}: in the tokenizer's configuration: {}", folder.string(), error.what());
  }
  std::ranges::stable_sort(result.added_tokens, {}, &AddedToken::id);
  result.entries = std::move(config);
  return result;
}

}  // namespace graft::text
