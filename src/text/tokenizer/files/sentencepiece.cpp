// Converts SentencePiece's tokenizer.model to a tokenizer.json.
#include <algorithm>
#include <limits>
#include <unordered_set>

#include "base/error.h"
#include "text/tokenizer/files/convert.h"
#include "text/tokenizer/files/sentencepiece_model.h"
#include "text/tokenizer/limits.h"
#include "text/tokenizer/unicode.h"

namespace graft::text {
namespace {

using Kind = SentencePieceModel::Kind;
using Entry = SentencePieceModel::Entry;

// A tuned model's configuration may give a spare piece, such as <unused0>, a name of its own.
void rename_pieces(const std::vector<AddedToken>& listed, std::vector<Entry>& pieces) {
  for (const AddedToken& token : listed) {
    if (token.id < 0 || token.id >= std::ssize(pieces) || token.content.empty()) continue;
    if (token.content.size() > kMaxRankedBytes)
      throw InputError("the configuration's name for piece {} is past the limit of {} bytes", token.id,
                       kMaxRankedBytes);
    if (pieces[token.id].text == token.content) continue;
    if (std::ranges::count(pieces, token.content, &Entry::text) == 0) pieces[token.id].text = token.content;
  }
}

// SentencePiece merges through an unused piece and splits it again afterwards, which no list of merges can express.
void refuse_reachable_unused_pieces(const std::vector<Entry>& pieces) {
  if (std::ranges::count(pieces, Kind::kUnused, &Entry::kind) == 0) return;
  std::unordered_set<std::string_view> normal;
  for (const Entry& piece : pieces) {
    if (piece.kind == Kind::kNormal) normal.insert(piece.text);
  }
  for (const Entry& piece : pieces) {
    const std::string_view text = piece.text;
    for (size_t split = 1; piece.kind == Kind::kUnused && split < text.size(); ++split) {
      if (normal.contains(text.substr(0, split)) && normal.contains(text.substr(split))) {
        throw InputError("the piece {:?} is marked unused, which is not supported; use the unrestricted model", text);
      }
    }
  }
}

std::optional<double> rank_of(const Entry& piece) {
  if (piece.kind == Kind::kNormal) return -piece.score;
  // SentencePiece matches user-defined pieces before any merge, so they get the first rank. Being added tokens is not
  // enough: a piece that contains U+2581 would not match the space that this stands for.
  if (piece.kind == Kind::kUserDefined) return -std::numeric_limits<double>::infinity();
  return std::nullopt;
}

Json replacing(std::string_view pattern, std::string_view content) {
  return {{"type", "Replace"}, {"pattern", {{"String", pattern}}}, {"content", content}};
}

// Describes how spaces are escaped, and where the dummy prefix (a space) goes. SentencePiece puts one before any text.
// transformers' LlamaTokenizer puts none before a space, and none after an added token unless `legacy` is set.
Json describe_spaces(bool has_prefix, const TokenizerConfig& config) {
  const Json marking = replacing(" ", kSpaceMark);
  if (!has_prefix) return {{"normalizer", marking}};
  if (config.family == "Llama" || config.legacy) {
    const char* scheme = config.legacy.value_or(false) ? "always" : "first";
    return {{"pre_tokenizer",
             {{"type", "Metaspace"}, {"replacement", kSpaceMark}, {"prepend_scheme", scheme}, {"split", false}}}};
  }
  const Json prefix{{"type", "Prepend"}, {"prepend", kSpaceMark}};
  return {{"normalizer", {{"type", "Sequence"}, {"normalizers", {prefix, marking}}}}};
}

Json describe_decoder(bool has_prefix) {
  Json steps{replacing(kSpaceMark, " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}};
  if (has_prefix) steps.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  return {{"type", "Sequence"}, {"decoders", steps}};
}

Json describe_added_tokens(const std::vector<Entry>& pieces, bool has_prefix) {
  Json tokens = Json::array();
  for (int32_t id = 0; id < std::ssize(pieces); ++id) {
    const auto& [text, score, kind] = pieces[id];
    const bool special = kind == Kind::kControl || kind == Kind::kUnknown;
    if (!special && kind != Kind::kUserDefined) continue;
    // With a dummy prefix no token may be normalised, because the normaliser would prepend the prefix to it too.
    const bool normalized = !special && !has_prefix && text.find(kSpaceMark) != std::string::npos;
    tokens.push_back(describe({.content = text, .id = id, .special = special, .normalized = normalized}));
  }
  return tokens;
}

}  // namespace

Json sentencepiece_description(bool has_prefix) {
  Json description = describe_spaces(has_prefix, {});
  description["decoder"] = describe_decoder(has_prefix);
  return description;
}

std::string convert_sentencepiece(std::string_view bytes, TokenizerConfig& config) {
  SentencePieceModel model = parse_sentencepiece_model(bytes);
  std::vector<Entry>& pieces = model.pieces;
  rename_pieces(config.added_tokens, pieces);
  refuse_reachable_unused_pieces(pieces);

  const std::string& unknown = std::ranges::find(pieces, Kind::kUnknown, &Entry::kind)->text;
  config.suggest("unk_token", unknown);
  for (const auto& [role, text] :
       {std::pair("bos_token", model.bos), {"eos_token", model.eos}, {"pad_token", model.pad}}) {
    const auto piece = std::ranges::find(pieces, text, &Entry::text);
    if (piece != pieces.end() && piece->kind == Kind::kControl) config.suggest(role, text);
  }

  const bool has_prefix = config.add_prefix_space.value_or(model.add_dummy_prefix);
  Json description = describe_spaces(has_prefix, config);
  description["decoder"] = describe_decoder(has_prefix);
  description["added_tokens"] = describe_added_tokens(pieces, has_prefix);
  description["model"] = {{"unk_token", unknown}, {"fuse_unk", true}, {"byte_fallback", model.byte_fallback}};

  std::vector<RankedToken> tokens;
  tokens.reserve(pieces.size());
  for (const Entry& piece : pieces) tokens.push_back({piece.text, rank_of(piece)});
  return with_ranked_tokens(std::move(description), tokens);
}

}  // namespace graft::text
