// The "added_tokens" of tokenizer.json: how they are numbered, and how they are found in text.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/pattern.h"
#include "text/tokenizer/piece.h"
#include "text/tokenizer/token_table.h"

namespace graft::text {

// A token that is matched whole in the text, before the text is split into words.
struct AddedToken {
  std::string content;
  int32_t id = kNoToken;
  bool special = false;
  bool normalized = false;   // Matched after the normaliser has run, not before.
  bool single_word = false;  // Matched only when no letter or digit is next to it.
  bool lstrip = false;       // The match absorbs the white space before it.
  bool rstrip = false;       // The match absorbs the white space after it.
};

// The added tokens of a tokenizer, numbered as `tokenizers` numbers them.
class AddedVocabulary {
 public:
  // Returns the token's id: the one it already has, or else the next after `vocabulary` and the other added tokens.
  // Adding a token again updates its options.
  int32_t add(AddedToken token, const TokenTable& vocabulary);

  const AddedToken* find(std::string_view content) const;
  const AddedToken* find(int32_t id) const;
  const std::map<int32_t, AddedToken>& by_id() const { return by_id_; }
  int32_t end_id() const { return by_id_.empty() ? 0 : by_id_.rbegin()->first + 1; }

 private:
  std::map<int32_t, AddedToken> by_id_;
  std::map<std::string, int32_t, std::less<>> ids_;
};

// Finds added tokens in text, taking the leftmost match, and the longest of those.
class AddedTokenFinder {
 public:
  struct Part {
    Piece piece;
    int32_t id;  // kNoToken for the text between tokens.
  };

  AddedTokenFinder() = default;
  explicit AddedTokenFinder(std::vector<AddedToken> tokens);

  // Splits `piece` into added tokens and the text between them. No part is empty.
  std::vector<Part> split(const Piece& piece) const;

 private:
  const AddedToken* longest_prefix(std::string_view text) const;
  bool touches_word(std::string_view text, Span span) const;

  std::vector<AddedToken> tokens_;  // Sorted by content.
  std::array<bool, 256> starts_token_{};
  Pattern word_character_;
};

}  // namespace graft::text
