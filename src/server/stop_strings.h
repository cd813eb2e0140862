#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace graft::server {

// Passes on a growing text up to its first stop string, holding back an end that may turn out to begin one.
class StopStrings {
 public:
  // None of `stops` is empty, and they outlive this.
  StopStrings(std::span<const std::string> stops, bool keeps_stop) : stops_(stops), keeps_stop_(keeps_stop) {}

  // Each returns the text that is now certain. Once a stop is found, there is no more.
  std::string add(std::string_view text);
  // For a token that the reply doesn't show, such as <|im_end|>. Only a stop string that has the whole token sees it.
  std::string add_hidden(std::string_view token);

  std::string flush() { return release(held_.size()); }
  const std::optional<std::string>& found() const { return found_; }

 private:
  enum class Byte : char { kShown, kFirstHidden, kLaterHidden };

  std::string search();
  std::string release(size_t size);
  bool splits_hidden_token(size_t at) const { return at < kinds_.size() && kinds_[at] == Byte::kLaterHidden; }
  bool may_begin_stop(size_t at) const;

  std::span<const std::string> stops_;
  bool keeps_stop_;
  std::string held_;
  std::vector<Byte> kinds_;  // For each byte of `held_`.
  std::optional<std::string> found_;
};

}  // namespace graft::server
