// Finds stop strings in a reply while it streams.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace graft::server {

// Passes a growing text through, up to its first stop string. It holds back any ending that may turn out to start one.
class StopStrings {
 public:
  // No stop string may be empty, and `stops` must outlive this object.
  StopStrings(std::span<const std::string> stops, bool keeps_stop) : stops_(stops), keeps_stop_(keeps_stop) {}

  // add() and add_hidden() return the text that can now be sent. Once a stop string is found, the text is complete.
  std::string add(std::string_view text);
  // Adds a token that the reply doesn't show, such as <|im_end|>. It can match only a stop string that contains it
  // whole.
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
