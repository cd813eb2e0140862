// Strings that track where their bytes came from, so that an answer can be found in a template's output.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace graft::jinja {

// A label that the caller gives to an input string. It must not be negative.
using Origin = int32_t;
// The origin of text that was computed from inputs and other text in a way that loses their positions.
constexpr Origin kMixedOrigin = -1;

// Says that the bytes [begin, end) came from an input. An empty input leaves an empty run.
struct Run {
  uint32_t begin;
  uint32_t end;
  Origin origin;
};

// A string that remembers which of its parts came from the inputs. The template itself wrote the rest.
class Text {
 public:
  Text() = default;
  explicit Text(std::string bytes);
  Text(std::string bytes, Origin origin);

  std::string_view view() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  const std::vector<Run>& runs() const { return runs_; }  // In order, never overlapping.
  size_t footprint() const { return bytes_.size() + runs_.size() * sizeof(Run); }
  bool has_one_origin() const { return runs_.size() == 1 && runs_[0].begin == 0 && runs_[0].end == size(); }
  std::string release() && { return std::move(bytes_); }

  void append(std::string_view bytes);
  void append(const Text& other);
  // Appends `other` after passing it through `escape`, which must map each character independently.
  void append_escaped(const Text& other, void (*escape)(std::string_view, std::string&));

  Text slice(size_t begin, size_t end) const;
  // Returns `bytes`, which were computed from the whole of this text, with this text's origin, or kMixedOrigin.
  Text rewritten(std::string bytes) const;

 private:
  void add_run(size_t begin, size_t end, Origin origin);

  std::string bytes_;
  std::vector<Run> runs_;
};

}  // namespace graft::jinja
