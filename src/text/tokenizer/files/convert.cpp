#include "text/tokenizer/files/convert.h"

#include <algorithm>
#include <tuple>

#include "base/error.h"
#include "text/tokenizer/unicode.h"

namespace graft::text {
namespace {

struct Merge {
  double rank;
  int32_t left;
  int32_t right;
  size_t left_size;
};

std::vector<Merge> merges_of(const std::vector<RankedToken>& tokens) {
  TokenTable ids(tokens.size());
  for (size_t id = 0; id < tokens.size(); ++id) {
    if (const int32_t earlier = ids.find(tokens[id].text); earlier != kNoToken) {
      throw InputError("tokens {} and {} are both {:?}; download the file again", earlier, id, tokens[id].text);
    }
    ids.add(tokens[id].text, static_cast<int32_t>(id));
  }
  const auto merging_id = [&](std::string_view text) {
    const int32_t id = ids.find(text);
    return id != kNoToken && tokens[id].rank ? id : kNoToken;
  };
  std::vector<Merge> merges;
  for (const RankedToken& token : tokens) {
    if (!token.rank) continue;
    const std::string_view text = token.text;
    for (size_t split = char_size(text[0]); split < text.size(); split += char_size(text[split])) {
      const int32_t left = merging_id(text.substr(0, split));
      const int32_t right = left == kNoToken ? kNoToken : merging_id(text.substr(split));
      if (right != kNoToken) merges.push_back({*token.rank, left, right, split});
    }
  }
  // These formats break a tie in rank by merging the leftmost pair. Listing the longer left part first does the same,
  // since a token that has begun to merge then keeps growing.
  std::ranges::stable_sort(merges, [](const Merge& a, const Merge& b) {
    return std::tie(a.rank, b.left_size) < std::tie(b.rank, a.left_size);
  });
  return merges;
}

Json description_of_family(const fs::path& folder, const TokenizerConfig& config) {
  constexpr std::string_view kQwenWords =
      R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const std::string& family = config.family;
  const bool qwen = family == "Qwen2";
  if (!family.empty() && !qwen && family != "GPT2" && family != "GPTNeoX" && family != "Roberta") {
    throw InputError("{}: a {} tokenizer needs a tokenizer.json; save it again with transformers' save_pretrained",
                     folder.string(), family);
  }
  Json description = byte_level_description(qwen ? kQwenWords : "", config.add_prefix_space.value_or(false));
  if (qwen || family == "GPTNeoX") description["normalizer"]["type"] = "NFC";
  return description;
}

Json read_merges(const fs::path& path) {
  const std::string bytes = read_file(path);
  Json merges = Json::array();
  for (std::string_view rest = without_bom(bytes); !rest.empty();) {
    std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (!line.empty() && !line.starts_with("#version")) merges.push_back(line);
  }
  return merges;
}

}  // namespace

// The vocabulary and the merges are spliced in as text, because inserting a vocabulary into Json takes quadratic time.
std::string with_vocabulary(Json description, std::string_view vocab, std::string_view merges) {
  Json model = std::move(description["model"]);
  model["type"] = "BPE";
  description.erase("model");
  description["version"] = "1.0";
  const auto unclosed = [](const Json& object) {
    std::string text = object.dump();
    text.pop_back();
    return text;
  };
  return fmt::format(R"({},"model":{},"vocab":{},"merges":{}}}}})", unclosed(description), unclosed(model), vocab,
                     merges);
}

std::string convert_vocab_and_merges(const fs::path& folder, const TokenizerConfig& config) {
  const std::string merges = read_merges(folder / "merges.txt").dump(-1, ' ', false, Json::error_handler_t::replace);
  return with_vocabulary(description_of_family(folder, config), without_bom(read_file(folder / "vocab.json")), merges);
}

std::string with_ranked_tokens(Json description, const std::vector<RankedToken>& tokens) {
  std::vector<std::string> quoted;
  quoted.reserve(tokens.size());
  std::string vocab;
  for (const RankedToken& token : tokens) {
    const size_t id = quoted.size();
    quoted.push_back(Json(token.text).dump());
    fmt::format_to(std::back_inserter(vocab), "{}{}:{}", id == 0 ? "" : ",", quoted.back(), id);
  }
  std::string merges;
  for (const Merge& merge : merges_of(tokens)) {
    merges.append(merges.empty() ? "[" : ",[").append(quoted[merge.left]).append(",").append(quoted[merge.right]) +=
        ']';
  }
  return with_vocabulary(std::move(description), "{" + vocab + "}", "[" + merges + "]");
}

Json byte_level_description(std::string_view pattern, bool add_prefix_space) {
  const Json bytes{{"type", "ByteLevel"},
                   {"add_prefix_space", add_prefix_space},
                   {"trim_offsets", true},
                   {"use_regex", pattern.empty()}};
  const Json split{{"type", "Split"}, {"pattern", {{"Regex", pattern}}}, {"behavior", "Isolated"}, {"invert", false}};
  const Json both{{"type", "Sequence"}, {"pretokenizers", {split, bytes}}};
  return {{"pre_tokenizer", pattern.empty() ? bytes : both}, {"decoder", bytes}};
}

Json describe(const AddedToken& token) {
  return {{"id", token.id},          {"content", token.content}, {"single_word", token.single_word},
          {"lstrip", token.lstrip},  {"rstrip", token.rstrip},   {"normalized", token.normalized},
          {"special", token.special}};
}

}  // namespace graft::text
