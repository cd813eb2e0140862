// Llama 3's tokenizer.model: a line for each token, with its bytes in base64 and its rank, which is also its id.
// The file holds neither the pattern that splits words nor the special tokens.
#include <algorithm>
#include <array>
#include <charconv>

#include "base/error.h"
#include "base/log.h"
#include "net/base64.h"
#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/files/convert.h"
#include "text/tokenizer/limits.h"

namespace graft::text {
namespace {

constexpr int32_t kLlamaRanks = 128'000;
constexpr int32_t kLlamaSpecialTokens = 256;
constexpr std::string_view kLlamaWords =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// These are Llama 3.1's names. The tokens that Llama 3 uses have the same ids in both.
std::string llama_special_token(int32_t index) {
  constexpr auto kNames = std::to_array<std::string_view>(
      {"begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1", "finetune_right_pad_id",
       "reserved_special_token_2", "start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag"});
  if (index < std::ssize(kNames)) return fmt::format("<|{}|>", kNames[index]);
  return fmt::format("<|reserved_special_token_{}|>", index - std::ssize(kNames) + 3);
}

std::string_view take_line(std::string_view& rest) {
  const std::string_view line = rest.substr(0, rest.find('\n'));
  rest.remove_prefix(std::min(line.size() + 1, rest.size()));
  return line.substr(0, line.find_last_not_of(" \r") + 1);
}

// Decodes a token, and writes its bytes in byte-level BPE's alphabet. Returns "" if `encoded` is not base64.
std::string byte_level_token(std::string_view encoded) {
  std::string token;
  for (const unsigned char byte : net::decode_base64(encoded).value_or("")) token += to_utf8(kCodeOfByte[byte]);
  return token;
}

std::optional<RankedToken> parse_line(std::string_view line) {
  const size_t space = line.find(' ');
  if (space == std::string_view::npos) return std::nullopt;
  std::string text = byte_level_token(line.substr(0, space));
  uint32_t rank = 0;
  const auto [end, error] = std::from_chars(line.data() + space + 1, line.data() + line.size(), rank);
  if (text.empty() || error != std::errc() || end != line.data() + line.size()) return std::nullopt;
  return RankedToken{std::move(text), rank};
}

std::vector<RankedToken> read_ranks(std::string_view rest) {
  std::vector<RankedToken> tokens;
  for (int number = 1; !rest.empty(); ++number) {
    const std::string_view line = take_line(rest);
    if (line.empty()) continue;
    std::optional<RankedToken> token = parse_line(line);
    if (!token) throw InputError("line {} is not a token in base64 and its rank; download the file again", number);
    if (token->text.size() > kMaxRankedBytes)
      throw InputError("the token on line {} is past the limit of {} bytes", number, kMaxRankedBytes);
    tokens.push_back(*std::move(token));
  }
  std::ranges::sort(tokens, {}, &RankedToken::rank);
  for (size_t rank = 0; rank < tokens.size(); ++rank) {
    if (tokens[rank].rank != static_cast<double>(rank)) {
      throw InputError("the ranks must count up from 0, but don't at {}; download the file again", rank);
    }
  }
  const auto is_byte = [](const RankedToken& token) { return token.text.size() == char_size(token.text[0]); };
  if (std::ranges::count_if(tokens, is_byte) < 256)
    throw InputError("some bytes have no rank; download the file again");
  return tokens;
}

// Returns the special tokens that the configuration lists, and Llama 3's for the ids that it leaves out.
Json special_tokens(int32_t ranks, const std::vector<AddedToken>& listed) {
  const bool lists_any = !listed.empty() && listed.back().id >= ranks;
  if (!lists_any && ranks != kLlamaRanks) {
    log::warn("tokenizer.model has {} ranks, not Llama 3's {}, but is given its pattern and special tokens", ranks,
              kLlamaRanks);
  }
  const int32_t last = lists_any ? listed.back().id : ranks + kLlamaSpecialTokens - 1;
  Json tokens = Json::array();
  for (int32_t id = ranks; id <= last; ++id) {
    if (const auto own = std::ranges::lower_bound(listed, id, {}, &AddedToken::id);
        own != listed.end() && own->id == id) {
      tokens.push_back(describe(*own));
    } else if (lists_any && (ranks != kLlamaRanks || id - ranks >= kLlamaSpecialTokens)) {
      throw InputError("no token has the id {}, though the configuration lists later ones; download the files again",
                       id);
    } else {
      tokens.push_back(describe({.content = llama_special_token(id - ranks), .id = id, .special = true}));
    }
  }
  return tokens;
}

}  // namespace

bool is_tiktoken(std::string_view bytes) {
  std::string_view rest = without_bom(bytes);
  rest.remove_prefix(std::min(rest.find_first_not_of("\r\n"), rest.size()));
  return parse_line(take_line(rest)).has_value();
}

std::string convert_tiktoken(std::string_view bytes, TokenizerConfig& config) {
  const std::vector<RankedToken> tokens = read_ranks(without_bom(bytes));
  Json description = byte_level_description(kLlamaWords, false);
  description["added_tokens"] = special_tokens(static_cast<int32_t>(tokens.size()), config.added_tokens);
  description["model"]["ignore_merges"] = true;
  config.suggest("bos_token", llama_special_token(0));
  config.suggest("eos_token", llama_special_token(1));
  return with_ranked_tokens(std::move(description), tokens);
}

}  // namespace graft::text
