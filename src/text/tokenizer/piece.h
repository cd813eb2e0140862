// Text on its way through normalisers and pre-tokenizers. It remembers where in the original each byte came from, which
// gives the tokens' offsets.
#pragma once

#include <forward_list>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/tokenizer.h"

namespace graft::text {

class Piece {
 public:
  explicit Piece(std::string_view original) : text_(original) {}

  std::string_view text() const { return text_; }
  size_t size() const { return text_.size(); }

  Piece slice(size_t begin, size_t end) const { return {text_.substr(begin, end - begin), origins_, offset_ + begin}; }

  // Returns the range of the original that the bytes [begin, end) came from. That range of bytes must not be empty.
  Span origin(size_t begin, size_t end) const {
    if (origins_ == nullptr) return {offset_ + begin, offset_ + end};
    return {origins_[offset_ + begin].begin, origins_[offset_ + end - 1].end};
  }

 private:
  friend class Rewrite;
  Piece(std::string_view text, const Span* origins, size_t offset) : text_(text), origins_(origins), offset_(offset) {}

  std::string_view text_;
  const Span* origins_ = nullptr;  // One for each byte; null while the text is the original.
  size_t offset_ = 0;              // An index into origins_, or into the original if that is null.
};

// Builds and owns a changed copy of a piece.
class Rewrite {
 public:
  explicit Rewrite(const Piece& source) : source_(source) {
    text_.reserve(source.size());
    origins_.reserve(source.size());
  }

  // Appends bytes [begin, end) of the source.
  void keep(size_t begin, size_t end) {
    text_ += source_.text().substr(begin, end - begin);
    for (size_t at = begin; at < end; ++at) origins_.push_back(source_.origin(at, at + 1));
  }

  // Appends text that stands for bytes [begin, end) of the source.
  void put(std::string_view text, size_t begin, size_t end) {
    text_ += text;
    origins_.insert(origins_.end(), text.size(), source_.origin(begin, end));
  }

  Piece result() const { return {text_, origins_.data(), 0}; }

 private:
  Piece source_;
  std::string text_;
  std::vector<Span> origins_;
};

// Keeps the rewritten pieces of one call alive.
using Rewrites = std::forward_list<Rewrite>;

}  // namespace graft::text
