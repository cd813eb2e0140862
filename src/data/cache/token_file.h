// A data set on disk: a header, then records in the order of the rows, then a checksum of it all. It is read a block
// at a time and not through a map, whose pages would count as the process's memory.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/example.h"
#include "data/readers/spool.h"

namespace graft::data {

inline constexpr int kTokenFileVersion = 3;

// The kind of a record. Every record has a text, and an example also has tokens.
enum class Entry : uint32_t {
  kExample,  // The text is the row's place, as it is for the next three.
  kCut,
  kDropped,
  kBlank,
  kBad,           // The text says what is wrong with a skipped row.
  kRewardInputs,  // The text is JSON that belongs to the example before it.
  kNotice,
  kWarning,
  kEnd,  // The last record, which is followed by the checksum.
};

// A text that starts with its data file's name is stored without that name, so that the data may be moved or renamed.
struct TokenFileLabel {
  std::string key;  // Identifies whatever the tokens were made from.
  std::vector<std::string> files;
};

struct Totals {
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
  int64_t longest = 0;        // The length of the longest sequence.
  int64_t most_together = 0;  // The most tokens of one example that a micro-batch must hold.

  void add(int64_t size, int64_t trained, int64_t longest_sequence) {
    tokens += size;
    trained_tokens += trained;
    longest = std::max(longest, longest_sequence);
    most_together = std::max(most_together, std::min(size, most_tokens_together(longest_sequence)));
  }
};

// The byte offsets of some records. Unlike a vector, a deque never holds two copies of itself while it grows.
using Offsets = std::deque<uint64_t>;

// Only one thread may use it at a time.
class TokenFile {
 public:
  struct Index {
    std::array<Offsets, static_cast<size_t>(Entry::kEnd)> offsets;  // By Entry. Warnings are among the notices.
    Totals totals;
    std::vector<size_t> examples_of_files;  // How many came from each of the label's files.

    Offsets& operator[](Entry entry) { return offsets[static_cast<size_t>(entry)]; }
  };

  TokenFile(Descriptor file, TokenFileLabel label);
  // Holds a small file in memory, as a single block.
  TokenFile(std::string bytes, TokenFileLabel label)
      : label_(std::move(label)), size_(bytes.size()), block_(std::move(bytes)) {}

  // Reads the whole file. The result is empty unless the file is intact, and has this version and key.
  std::optional<Index> check() const;

  Entry entry_at(uint64_t offset) const;
  Example example_at(uint64_t offset) const;
  std::string text_at(uint64_t offset) const;

 private:
  // The result is valid until the next call.
  std::string_view read(uint64_t offset, size_t size) const;
  std::string_view record_at(uint64_t offset) const;

  Descriptor file_;
  TokenFileLabel label_;
  uint64_t size_ = 0;
  mutable std::string block_;
  mutable uint64_t block_offset_ = 0;
};

class TokenWriter {
 public:
  explicit TokenWriter(Spool output = {}, TokenFileLabel label = {});

  // `file` is the index of the label's file that the text is about, if it has any.
  void add_text(Entry entry, std::string_view text, size_t file = 0) { add(entry, {}, text, file); }
  // Adds the row as an example, unless it has nothing to learn. `was_cut` says that it was truncated.
  void add_row(const Example& example, bool was_cut, std::string_view place, size_t file = 0);
  // Adds an example that has no trained token. `reward_inputs` may be empty.
  void add_prompt(const Example& prompt, std::string_view reward_inputs, std::string_view place, size_t file);
  int64_t count(Entry entry) const { return counts_[static_cast<size_t>(entry)]; }
  std::shared_ptr<const TokenFile> finish() &&;

 private:
  void add(Entry entry, const Example& example, std::string_view text, size_t file);

  Spool output_;
  TokenFileLabel label_;
  std::string record_;
  uint64_t checksum_ = 0;
  std::array<int64_t, static_cast<size_t>(Entry::kEnd)> counts_{};
};

}  // namespace graft::data
