#include "server/stop_strings.h"

#include <algorithm>

namespace graft::server {

std::string StopStrings::add(std::string_view text) {
  held_ += text;
  kinds_.resize(held_.size(), Byte::kShown);
  return search();
}

std::string StopStrings::add_hidden(std::string_view token) {
  // SentencePiece's tokenizers decode some special tokens with a space before them.
  if (token.size() > 1 && token.front() == ' ') token.remove_prefix(1);
  const auto has_token = [&](const std::string& stop) { return stop.find(token) != std::string::npos; };
  if (token.empty() || std::ranges::none_of(stops_, has_token)) return {};
  held_ += token;
  kinds_.push_back(Byte::kFirstHidden);
  kinds_.resize(held_.size(), Byte::kLaterHidden);
  return search();
}

std::string StopStrings::search() {
  // The match that ends first wins, so the result doesn't depend on how the text was split into tokens.
  size_t end = std::string::npos;
  for (const std::string& stop : stops_) {
    size_t at = held_.find(stop);
    while (at != std::string::npos && (splits_hidden_token(at) || splits_hidden_token(at + stop.size())))
      at = held_.find(stop, at + 1);
    if (at == std::string::npos || at + stop.size() > end) continue;
    if (at + stop.size() < end || stop.size() > found_->size()) found_ = stop;
    end = at + stop.size();
  }
  if (found_) {
    const std::string before = release(end - found_->size());
    release(held_.size());
    return keeps_stop_ ? before + *found_ : before;
  }
  size_t certain = 0;
  while (certain < held_.size() && !may_begin_stop(certain)) ++certain;
  return release(certain);
}

bool StopStrings::may_begin_stop(size_t at) const {
  const std::string_view rest = std::string_view(held_).substr(at);
  return !splits_hidden_token(at) &&
         std::ranges::any_of(stops_, [&](const std::string& stop) { return stop.starts_with(rest); });
}

// Removes the first `size` held bytes, and returns those of them that aren't hidden.
std::string StopStrings::release(size_t size) {
  std::string shown;
  for (size_t at = 0; at < size; ++at) {
    if (kinds_[at] == Byte::kShown) shown += held_[at];
  }
  held_.erase(0, size);
  kinds_.erase(kinds_.begin(), kinds_.begin() + size);
  return shown;
}

}  // namespace graft::server
