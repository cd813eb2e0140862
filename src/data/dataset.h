// A data set's token ids and labels. They stay on disk: memory holds 8 bytes for each row.
#pragma once

#include <type_traits>

#include "data/cache/token_file.h"
#include "data/notice.h"

namespace graft::data {

// A list of examples or of texts, each read from the file when it is asked for. Cheap to copy, but the lists of one
// file are for one thread at a time.
template <class Item>
class Stored {
 public:
  struct Iterator {
    using value_type = Item;
    using difference_type = int64_t;

    Item operator*() const { return (*list)[index]; }
    Iterator& operator++() { return ++index, *this; }
    Iterator operator++(int) { return {list, index++}; }
    bool operator==(const Iterator&) const = default;

    const Stored* list = nullptr;
    size_t index = 0;
  };

  Stored() = default;
  Stored(std::shared_ptr<const TokenFile> file, Offsets offsets)
      : file_(std::move(file)), offsets_(std::make_shared<Offsets>(std::move(offsets))) {}

  size_t size() const { return offsets_ ? offsets_->size() : 0; }
  bool empty() const { return size() == 0; }
  Iterator begin() const { return {this, 0}; }
  Iterator end() const { return {this, size()}; }
  Item operator[](size_t index) const {
    if constexpr (std::is_same_v<Item, Example>) {
      return file_->example_at(offsets_->at(index));
    } else {
      return file_->text_at(offsets_->at(index));
    }
  }

  // Returns the texts of the same records.
  Stored<std::string> texts() const {
    Stored<std::string> texts;
    texts.file_ = file_;
    texts.offsets_ = offsets_;
    return texts;
  }
  // Returns the items whose mark equals `wanted`.
  Stored where(const std::vector<bool>& marks, bool wanted) const {
    Offsets chosen;
    for (size_t index = 0; index < size(); ++index) {
      if (marks[index] == wanted) chosen.push_back((*offsets_)[index]);
    }
    return {file_, std::move(chosen)};
  }

 private:
  template <class>
  friend class Stored;

  std::shared_ptr<const TokenFile> file_;
  std::shared_ptr<const Offsets> offsets_;
};

struct Dataset {
  // Returns nothing if the file is damaged or incomplete.
  static std::optional<Dataset> open(const std::shared_ptr<const TokenFile>& file, int64_t max_length);
  static Dataset written_by(TokenWriter writer, int64_t max_length);

  Stored<std::string> places() const { return examples.texts(); }  // "train.jsonl:41"
  std::vector<int64_t> source_sizes() const;                       // The number of examples from each source.
  // Returns one side of preference rows as supervised ones. Rows that lack that side are left out.
  Dataset side(PreferenceAnswer answer) const;
  // Moves the marked examples to a data set of their own. Both keep their order.
  Dataset take(const std::vector<bool>& marks);

  Stored<Example> examples;  // In file order. Each has a trained token, unless it is a prompt for the model to answer.
  Stored<std::string> reward_inputs;  // With RowKind::kPrompts, the JSON of each example's RewardInputs.
  Totals totals;
  std::vector<size_t> source_ends;  // For each source that was read, the number of examples up to its end.
  Stored<std::string> cut;          // The places of the rows that were truncated to max_length, and kept.
  Stored<std::string> dropped;      // The places of the rows that truncation left with nothing to learn.
  Stored<std::string> blank;        // The places of the rows that had nothing to learn at any length.
  Stored<std::string> bad;          // What is wrong with each row that skip_bad_rows left out, with its place.
  std::vector<Notice> notices;      // The notes and warnings that were logged when the rows were read.
  int64_t max_length = 0;
  std::vector<fs::path> files;  // The files that were read.
};

// Hashes the ids, the labels, any branches and their answers' numbers. Checkpoints store the result, so the method must
// never change.
uint64_t checksum_of(const Example& example, uint64_t seed = 0);

}  // namespace graft::data
