// A model's tokenizer: text to token ids and back.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace graft::text {

// Bytes [begin, end) of a text.
struct Span {
  size_t begin = 0;
  size_t end = 0;
};

struct Encoding {
  std::vector<int32_t> ids;
  std::vector<Span> spans;  // Each token's bytes in the text. Empty for one that the post-processor added.
};

// The tokens that a model's tokenizer_config.json names, as text.
struct SpecialTokens {
  std::optional<std::string> bos, eos, pad, unk;
};

struct TokenizerParts;

// Produces the same ids as Hugging Face `tokenizers`. It is cheap to copy, and safe to use from many threads.
class Tokenizer {
 public:
  enum class Specials { kNone, kAutomatic };  // Whether the post-processor adds BOS and the like.

  static Tokenizer load(const fs::path& model_folder);
  explicit Tokenizer(std::shared_ptr<const TokenizerParts> parts) : parts_(std::move(parts)) {}

  // Throws an InputError for text that is not valid UTF-8.
  Encoding encode(std::string_view text, Specials specials) const;
  // Returns the bytes of these tokens, including special ones. The result may end inside a character, and decoding a
  // prefix of `ids` gives a prefix of it. An id that no token has (a padding row of the embedding) adds nothing.
  std::string decode(const std::vector<int32_t>& ids) const;

  std::optional<int32_t> find(std::string_view token) const;
  // Whether the token is matched whole in the text, before any merge. Every special token is an added token.
  bool is_added(int32_t id) const;
  bool is_special(int32_t id) const;
  int32_t size() const;  // The largest id plus one.
  const SpecialTokens& special_tokens() const;
  std::optional<int32_t> eos_id() const { return special_tokens().eos ? find(*special_tokens().eos) : std::nullopt; }

 private:
  std::shared_ptr<const TokenizerParts> parts_;
};

}  // namespace graft::text
