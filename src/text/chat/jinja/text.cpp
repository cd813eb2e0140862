#include "text/chat/jinja/text.h"

#include <algorithm>

#include "text/chat/jinja/limits.h"

namespace graft::jinja {

Text::Text(std::string bytes) : bytes_(std::move(bytes)) { check_text_size(size()); }

Text::Text(std::string bytes, Origin origin) : Text(std::move(bytes)) { add_run(0, size(), origin); }

void Text::append(std::string_view bytes) {
  check_text_size(footprint() + bytes.size());
  bytes_ += bytes;
}

void Text::append(const Text& other) {
  check_text_size(footprint() + other.footprint());
  for (const Run& run : other.runs_) add_run(size() + run.begin, size() + run.end, run.origin);
  bytes_ += other.bytes_;
}

void Text::append_escaped(const Text& other, void (*escape)(std::string_view, std::string&)) {
  size_t done = 0;
  for (const Run& run : other.runs_) {
    escape(other.view().substr(done, run.begin - done), bytes_);
    const size_t begin = size();
    escape(other.view().substr(run.begin, run.end - run.begin), bytes_);
    add_run(begin, size(), run.origin);
    done = run.end;
  }
  escape(other.view().substr(done), bytes_);
  check_text_size(footprint());
}

Text Text::slice(size_t begin, size_t end) const {
  Text part(bytes_.substr(begin, end - begin));
  auto run = std::partition_point(runs_.begin(), runs_.end(), [&](const Run& each) { return each.end < begin; });
  for (; run != runs_.end() && run->begin <= end; ++run) {
    const size_t from = std::max<size_t>(run->begin, begin);
    const size_t to = std::min<size_t>(run->end, end);
    // An input that is empty, or is trimmed to nothing, still marks its place.
    if (from < to || run->begin == run->end || begin == end) part.add_run(from - begin, to - begin, run->origin);
  }
  return part;
}

Text Text::rewritten(std::string bytes) const {
  if (runs_.empty()) return Text(std::move(bytes));
  return {std::move(bytes), has_one_origin() ? runs_[0].origin : kMixedOrigin};
}

void Text::add_run(size_t begin, size_t end, Origin origin) {
  if (!runs_.empty() && runs_.back().origin == origin && runs_.back().end == begin) {
    runs_.back().end = static_cast<uint32_t>(end);
  } else {
    runs_.push_back({static_cast<uint32_t>(begin), static_cast<uint32_t>(end), origin});
  }
}

}  // namespace graft::jinja
