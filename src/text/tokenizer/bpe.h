// Byte-pair encoding, as the "model" of tokenizer.json defines it.
#pragma once

#include <array>
#include <atomic>
#include <string_view>
#include <vector>

#include "text/tokenizer/merges.h"
#include "text/tokenizer/piece.h"
#include "text/tokenizer/token_table.h"

namespace graft::text {

class Node;

// Turns words into tokens.
class Bpe {
 public:
  // The symbols of a word are its bytes if `byte_level`, and otherwise its characters.
  Bpe(const Node& model, bool byte_level);

  void encode(const std::vector<Piece>& words, Encoding& encoding) const;
  const TokenTable& vocabulary() const { return vocabulary_; }

 private:
  // Whether merging a token's own text gives that token. It nearly always does, and then such a word takes one look-up.
  enum class Reachable : uint8_t { kUnknown, kYes, kNo };

  void read_vocabulary(const Node& vocab);
  void read_merges(const Node& merges);
  void note_space_merge(std::string_view left);

  size_t next_unmergeable_boundary(std::string_view word, size_t begin) const;
  void encode_part(const Piece& part, std::vector<Symbol>& symbols, Encoding& encoding) const;
  void initial_symbols(std::string_view text, std::vector<Symbol>& symbols) const;
  bool add_fallback_bytes(std::string_view character, uint32_t at, std::vector<Symbol>& symbols) const;
  const TokenTable& by_text() const { return byte_level_ ? by_bytes_ : vocabulary_; }

  bool byte_level_;
  bool ignore_merges_ = false;
  bool fuse_unknown_ = false;
  int32_t unknown_ = kNoToken;
  TokenTable vocabulary_;
  TokenTable by_bytes_;  // The vocabulary keyed by raw bytes, if it is byte-level.
  Merges merges_;
  std::array<int32_t, 256> byte_ids_{};      // The token of each single byte.
  std::array<int32_t, 256> fallback_ids_{};  // <0x00> to <0xFF>, with byte_fallback.
  std::array<bool, 256> joins_space_{};      // Whether any merge joins this byte to a "▁" after it.
  // Indexed by id, and filled in on first use. Threads that race store the same value, and after that only read.
  mutable std::vector<std::atomic<Reachable>> reachable_;
};

}  // namespace graft::text
