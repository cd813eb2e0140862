#include "text/tokenizer/decoder.h"

#include <fmt/format.h>

#include <charconv>

#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/limits.h"
#include "text/tokenizer/node.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pre_tokenizer.h"

namespace graft::text {
namespace {

std::string replaced(std::string_view token, const Pattern& pattern, std::string_view content) {
  Rewrites rewrites;
  return std::string(replace(Piece(token), pattern, content, rewrites).text());
}

// "<0x41>" becomes "A".
void decode_fallback(std::string& token, bool /*is_first*/) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5]) token.assign(1, static_cast<char>(byte));
}

}  // namespace

Decoder::Decoder(const Node& node) : separator_(node.is_null() ? " " : "") {
  if (!node.is_null()) read(node);
}

void Decoder::read(const Node& node) {
  const std::string_view type = node["type"].string();
  if (type == "Sequence") {
    for (const Node& step : node["decoders"].items()) read(step);
  } else if (type == "Fuse") {
    stage_ = Stage::kText;
  } else if (type == "Strip") {
    if (stage_ != Stage::kText || strip_count_ > 0 || node["stop"].index() > 0) {
      node.fail("Strip is supported only once, after Fuse, and at the start of the text");
    }
    stripped_ = read_character(node["content"]);
    strip_count_ = node["start"].index();
  } else {
    read_token_step(node);
  }
}

void Decoder::read_token_step(const Node& node) {
  const std::string_view type = node["type"].string();
  const Stage stage = stage_;
  if (type == "ByteLevel") {
    byte_level_ = true;
    stage_ = Stage::kText;
  } else if (type == "ByteFallback") {
    steps_.emplace_back(decode_fallback);
    stage_ = Stage::kByteRuns;
  } else if (type == "Replace") {
    steps_.emplace_back([pattern = Pattern::read(node["pattern"]), content = std::string(node["content"].string())](
                            std::string& token, bool) { token = replaced(token, pattern, content); });
  } else if (type == "Metaspace") {
    const bool prepends = read_prepend_scheme(node) != PrependScheme::kNever;
    steps_.emplace_back(
        [mark = Pattern::literal(read_character(node["replacement"])), prepends](std::string& token, bool is_first) {
          token = replaced(token, mark, is_first && prepends ? "" : " ");
        });
  } else {
    node.refuse_type("ByteLevel, Metaspace, Replace, ByteFallback, Fuse and Strip");
  }
  if (stage != Stage::kTokens)
    node.fail(fmt::format("{} is not supported after ByteLevel, ByteFallback or Fuse", type));
}

std::string Decoder::decode(const std::vector<Token>& tokens) const {
  std::string text;
  std::string bytes;
  for (const Token& token : tokens) {
    const bool is_first = &token == tokens.data();
    bytes = token.text;
    for (const auto& step : steps_) {
      step(bytes, is_first);
      check_growth(token.text.size(), bytes.size());
    }
    if (!is_first) text += separator_;
    // If an earlier step changed an added token, it has rewritten it in the byte-level alphabet. Such steps exist for
    // other tools' decoders, which can't tell added tokens from the rest.
    const bool spells_bytes = byte_level_ && (token.in_vocabulary || bytes != token.text);
    text += spells_bytes ? spelled_bytes(bytes).value_or(bytes) : bytes;
  }
  for (int count = 0; count < strip_count_ && text.starts_with(stripped_); ++count) text.erase(0, stripped_.size());
  return text;
}

}  // namespace graft::text
