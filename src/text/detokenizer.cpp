#include "text/detokenizer.h"

#include <utility>

#include "text/tokenizer/unicode.h"

namespace graft::text {
namespace {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";

// Whether `bytes` is an incomplete but so far valid UTF-8 character.
bool begins_character(std::string_view bytes) {
  const size_t size = char_size(bytes[0]);
  if (bytes.size() >= size) return false;
  // The valid range of the second byte depends on the first, but always includes one of these two.
  for (const char filler : {'\x80', '\xBF'}) {
    std::string whole(bytes);
    whole.resize(size, filler);
    if (valid_utf8_size(whole) == size) return true;
  }
  return false;
}

// Removes and returns the complete characters, with invalid sequences replaced. An incomplete last one stays in
// `bytes`.
std::string take_characters(std::string& bytes) {
  std::string text;
  std::string_view rest = bytes;
  while (true) {
    const size_t valid = valid_utf8_size(rest);
    text += rest.substr(0, valid);
    rest.remove_prefix(valid);
    if (rest.empty() || begins_character(rest)) break;
    size_t broken = 1;
    while (broken < rest.size() && begins_character(rest.substr(0, broken + 1))) ++broken;
    text += kReplacement;
    rest.remove_prefix(broken);
  }
  bytes.erase(0, bytes.size() - rest.size());
  return text;
}

}  // namespace

Detokenizer::Detokenizer(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {
  const auto is_blank = [&](int32_t id) { return tokenizer_.decode({id}).find_first_not_of(' ') == std::string::npos; };
  while (anchor_ < tokenizer_.size() && is_blank(anchor_)) ++anchor_;
  anchor_size_ = tokenizer_.decode({anchor_}).size();
}

std::string Detokenizer::bytes_of(int32_t id) const { return tokenizer_.decode({anchor_, id}).substr(anchor_size_); }

std::string Detokenizer::add(int32_t id) {
  unfinished_ += bytes_of(id);
  return take_characters(unfinished_);
}

std::string Detokenizer::finish() { return with_valid_utf8(std::exchange(unfinished_, {})); }

std::string with_valid_utf8(std::string bytes) {
  std::string text = take_characters(bytes);
  if (!bytes.empty()) text += kReplacement;
  return text;
}

}  // namespace graft::text
