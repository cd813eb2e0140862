#include "import/gguf_tokenizer.h"

#include <fmt/ranges.h>

#include <unordered_set>

#include "export/gguf/splitting.h"
#include "text/tokenizer/files/convert.h"
#include "text/tokenizer/files/sentencepiece_model.h"
#include "text/tokenizer/limits.h"

namespace graft::importing {
namespace {

using Kind = text::SentencePieceModel::Kind;  // GGUF numbers the kinds of token as SentencePiece does.
using Token = text::SentencePieceModel::Entry;

// Returns the list under `key`, or an empty one.
const Json& list_of(const Settings& keys, const char* key, bool (Json::*is_valid)() const noexcept) {
  static const Json kEmpty = Json::array();
  const Json& list = keys.has(key) ? keys.json()[key] : kEmpty;
  if (!list.is_array() || !std::ranges::all_of(list, is_valid))
    throw InputError("{}: {} is damaged", keys.place(), key);
  return list;
}

std::vector<Token> read_tokens(const Settings& keys) {
  const Json& texts = list_of(keys, "tokens", &Json::is_string);
  const Json& scores = list_of(keys, "scores", &Json::is_number);
  const Json& kinds = list_of(keys, "token_type", &Json::is_number_integer);
  if (texts.empty()) throw InputError("{}: tokens is missing", keys.place());
  std::vector<Token> tokens;
  std::unordered_set<std::string> seen;
  for (size_t id = 0; id < texts.size(); ++id) {
    Token& token = tokens.emplace_back(Token{texts[id].get<std::string>()});
    if (token.text.size() > text::kMaxRankedBytes)
      throw InputError("{}: token {} is past the limit of {} bytes", keys.place(), id, text::kMaxRankedBytes);
    if (id < scores.size()) token.score = static_cast<float>(std::clamp(scores[id].get<double>(), -1e30, 1e30));
    if (id < kinds.size() && kinds[id] >= 1 && kinds[id] <= 6) token.kind = kinds[id].get<Kind>();
    // No text can give a token that is empty, or that repeats another.
    while (token.text.empty() || !seen.insert(token.text).second)
      token = {fmt::format("{}[UNUSED{}]", token.text, id), 0, Kind::kUnused};
  }
  return tokens;
}

// llama.cpp tells Phi-3 by its name, and then drops the spaces after nearly all of its special tokens.
Json added_tokens_of(const std::vector<Token>& tokens, std::string model_name) {
  std::ranges::transform(model_name, model_name.begin(), [](unsigned char letter) { return std::tolower(letter); });
  const bool is_phi3 = model_name.find("phi-3") != std::string::npos || model_name.find("phi3") != std::string::npos;
  Json added = Json::array();
  for (int32_t id = 0; id < std::ssize(tokens); ++id) {
    const auto& [content, score, kind] = tokens[id];
    if (kind != Kind::kControl && kind != Kind::kUnknown && kind != Kind::kUserDefined) continue;
    text::AddedToken token{.content = content, .id = id};
    token.special = kind != Kind::kUserDefined;
    token.normalized = false;
    token.rstrip = is_phi3 && content != "<unk>" && content != "<s>" && content != "<|endoftext|>";
    added.push_back(text::describe(token));
  }
  return added;
}

Json byte_level_description(const exporting::gguf::KnownSplitting& splitting) {
  Json description = text::byte_level_description(splitting.patterns[0], /*add_prefix_space=*/false);
  Json& steps = description["pre_tokenizer"]["pretokenizers"];
  for (size_t i = 1; i < splitting.patterns.size(); ++i) {
    Json split = steps[0];
    split["pattern"]["Regex"] = splitting.patterns[i];
    steps.insert(steps.end() - 1, std::move(split));
  }
  description["model"] = {{"ignore_merges", splitting.ignores_merges}};
  return description;
}

exporting::gguf::KnownSplitting splitting_of(const Settings& keys) {
  const auto name = keys.get<std::string>("pre");
  std::vector<std::string> names;
  for (const exporting::gguf::KnownSplitting& known : exporting::gguf::known_splittings()) {
    if (std::ranges::count(known.names, name) > 0) return known;
    std::ranges::copy(known.names, std::back_inserter(names));
  }
  keys.refuse("pre", fmt::format("the pre-tokenizers that are: {}", fmt::join(names, ", ")));
}

// The post-processor that puts these tokens around plain text.
Json framing(const std::vector<Token>& tokens, std::optional<int64_t> first, std::optional<int64_t> last) {
  Json processor = {{"type", "TemplateProcessing"}, {"special_tokens", Json::object()}};
  const auto frame = [&](std::optional<int64_t> id) {
    if (!id) return;
    const std::string& token = tokens[*id].text;
    processor["single"].push_back({{"SpecialToken", {{"id", token}, {"type_id", 0}}}});
    processor["special_tokens"][token] = {{"id", token}, {"ids", Json::array({*id})}, {"tokens", Json::array({token})}};
  };
  frame(first);
  processor["single"].push_back({{"Sequence", {{"id", "A"}, {"type_id", 0}}}});
  frame(last);
  Json pair = processor["single"];
  pair.push_back({{"Sequence", {{"id", "B"}, {"type_id", 1}}}});
  processor["pair"] = std::move(pair);
  return processor;
}

class TokenizerFiles {
 public:
  TokenizerFiles(const GgufFile& file, Settings keys)
      : file_(file), keys_(std::move(keys)), model_(keys_.get<std::string>("model")), tokens_(read_tokens(keys_)) {
    if (model_ == "gpt2") splitting_ = splitting_of(keys_);
    // These are llama.cpp's defaults.
    bos_ = id_of("bos", model_ == "llama" ? std::optional(1) : std::nullopt);
    eos_ = id_of("eos", model_ == "llama" ? std::optional(2) : std::nullopt);
    adds_bos_ = bos_ && (model_ == "gemma4" || keys_.get("add_bos_token", !splitting_ || splitting_->ignores_merges));
  }

  std::map<std::string, std::string> all() const {
    std::map<std::string, std::string> files = {{"tokenizer.json", tokenizer()}};
    Json config = {{"tokenizer_class", "PreTrainedTokenizerFast"}};
    Json generation = {{"eos_token_id", Json::array()}};
    if (bos_) config["bos_token"] = tokens_[*bos_].text;
    if (eos_) config["eos_token"] = tokens_[*eos_].text;
    if (const auto padding = id_of("padding")) config["pad_token"] = tokens_[*padding].text;
    for (const char* role : {"eos", "eot", "eom", "fim_pad", "fim_sep", "fim_rep"}) {
      if (const auto id = id_of(role)) generation["eos_token_id"].push_back(*id);
    }
    files["tokenizer_config.json"] = config.dump(2);
    if (!generation["eos_token_id"].empty()) files["generation_config.json"] = generation.dump(2);
    const Settings metadata = file_.settings_under("tokenizer");
    for (const auto& [key, name] : {std::pair("chat_template", "chat_template.jinja"),
                                    {"chat_template.tool_use", "additional_chat_templates/tool_use.jinja"}}) {
      if (metadata.has(key)) files[name] = with_bos(metadata.get<std::string>(key));
    }
    return files;
  }

 private:
  std::optional<int64_t> id_of(const std::string& role, std::optional<int64_t> usual = {}) const {
    const int64_t id = keys_.get(role + "_token_id", usual.value_or(-1));
    return id >= 0 && id < std::ssize(tokens_) ? std::optional(id) : std::nullopt;
  }

  // llama.cpp starts a chat with BOS too, whether or not the template writes it.
  std::string with_bos(const std::string& source) const {
    const bool writes_it = source.find("bos_token") != std::string::npos ||
                           (bos_ && source.find(tokens_[*bos_].text) != std::string::npos);
    return adds_bos_ && !writes_it ? "{% if true %}{{ bos_token }}{% endif %}\n" + source
                                   : source;  // Jinja drops this newline.
  }

  std::string tokenizer() const {
    Json description = splitting_ ? byte_level_description(*splitting_)
                                  : text::sentencepiece_description(keys_.get("add_space_prefix", model_ == "llama"));
    if (!splitting_) description["model"] = {{"byte_fallback", true}};
    description["added_tokens"] =
        added_tokens_of(tokens_, file_.settings_under("general").get<std::string>("name", ""));
    description["post_processor"] =
        framing(tokens_, adds_bos_ ? bos_ : std::nullopt, keys_.get("add_eos_token", false) ? eos_ : std::nullopt);
    if (model_ == "llama") {  // Any two tokens merge if they spell a third, the highest score first.
      std::vector<text::RankedToken> ranked;
      ranked.reserve(tokens_.size());
      for (const Token& token : tokens_) ranked.push_back({token.text, -token.score});
      return text::with_ranked_tokens(std::move(description), ranked);
    }
    nlohmann::json ids;  // Unlike Json, it finds a key without a linear search.
    for (size_t id = 0; id < tokens_.size(); ++id) ids[tokens_[id].text] = id;
    return text::with_vocabulary(std::move(description), ids.dump(), list_of(keys_, "merges", &Json::is_string).dump());
  }

  const GgufFile& file_;
  Settings keys_;
  std::string model_;
  std::vector<Token> tokens_;
  std::optional<exporting::gguf::KnownSplitting> splitting_;  // Only a byte-level tokenizer has one.
  std::optional<int64_t> bos_, eos_;
  bool adds_bos_ = false;
};

}  // namespace

std::map<std::string, std::string> tokenizer_files_of(const GgufFile& file) {
  Settings keys = file.settings_under("tokenizer.ggml");
  const auto model = keys.get<std::string>("model", "none");
  if (model == "none" || model == "no_vocab") return {};
  if (model != "gpt2" && model != "llama" && model != "gemma4") keys.refuse("model", "gpt2, llama and gemma4 are");
  return TokenizerFiles(file, std::move(keys)).all();
}

}  // namespace graft::importing
