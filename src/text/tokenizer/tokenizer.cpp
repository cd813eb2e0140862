#include "text/tokenizer/tokenizer.h"

#include <algorithm>

#include "base/error.h"
#include "text/tokenizer/parts.h"
#include "text/tokenizer/unicode.h"

namespace graft::text {
namespace {

// Encodes the added tokens in `piece`, and passes the text between them to `encode_text`.
template <class EncodeText>
void encode_around(const AddedTokenFinder& finder, const Piece& piece, Encoding& encoding, EncodeText encode_text) {
  for (const auto& [part, id] : finder.split(piece)) {
    if (id == kNoToken) {
      encode_text(part);
    } else {
      encoding.ids.push_back(id);
      encoding.spans.push_back(part.origin(0, part.size()));
    }
  }
}

void insert(const std::vector<int32_t>& ids, size_t at, Encoding& encoding) {
  encoding.ids.insert(encoding.ids.end(), ids.begin(), ids.end());
  encoding.spans.resize(encoding.ids.size(), {at, at});
}

}  // namespace

int32_t TokenizerParts::size() const { return std::max(model.vocabulary().end_id(), added.end_id()); }

Encoding Tokenizer::encode(std::string_view text, Specials specials) const {
  if (const size_t valid = valid_utf8_size(text); valid < text.size()) {
    throw InputError("the text is not valid UTF-8 at byte {} (0x{:02X}); convert it to UTF-8", valid,
                     static_cast<uint8_t>(text[valid]));
  }
  const TokenizerParts& parts = *parts_;
  Encoding encoding;
  const size_t expected = text.size() / 3 + 2;  // English has about four bytes a token.
  encoding.ids.reserve(expected);
  encoding.spans.reserve(expected);

  if (specials == Specials::kAutomatic) insert(parts.post_processor.before, 0, encoding);
  encode_around(parts.raw_tokens, Piece(text), encoding, [&](const Piece& raw) {
    Rewrites rewrites;
    encode_around(parts.normalized_tokens, parts.normalizer.apply(raw, rewrites), encoding, [&](const Piece& normal) {
      parts.model.encode(parts.pre_tokenizer.split(normal, rewrites), encoding);
    });
  });
  if (specials == Specials::kAutomatic) insert(parts.post_processor.after, text.size(), encoding);
  return encoding;
}

std::string Tokenizer::decode(const std::vector<int32_t>& ids) const {
  Rewrites rewrites;
  std::vector<Decoder::Token> tokens;
  tokens.reserve(ids.size());
  for (const int32_t id : ids) {
    const std::string_view text = parts_->model.vocabulary().text(id);
    if (const AddedToken* added = parts_->added.find(id)) {
      // An added token is decoded in its normalised form, as it was matched. That restores the space that a Prepend
      // normaliser made it absorb.
      const Piece content(added->content);
      const Piece matched = added->normalized ? parts_->normalizer.apply(content, rewrites) : content;
      tokens.push_back({matched.text(), added->content == text});
    } else if (!text.empty()) {
      tokens.push_back({text, true});
    }
  }
  return parts_->decoder.decode(tokens);
}

std::optional<int32_t> Tokenizer::find(std::string_view token) const {
  if (const AddedToken* added = parts_->added.find(token)) return added->id;
  const int32_t id = parts_->model.vocabulary().find(token);
  return id == kNoToken ? std::nullopt : std::optional(id);
}

bool Tokenizer::is_added(int32_t id) const { return parts_->added.find(id) != nullptr; }

bool Tokenizer::is_special(int32_t id) const {
  const AddedToken* added = parts_->added.find(id);
  return added != nullptr && added->special;
}

int32_t Tokenizer::size() const { return parts_->size(); }

const SpecialTokens& Tokenizer::special_tokens() const { return parts_->special_tokens; }

}  // namespace graft::text
