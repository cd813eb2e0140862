#include "data/row_encoder.h"

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <set>
#include <thread>
#include <variant>

#include "base/spelling.h"
#include "data/objective_rows.h"
#include "data/readers/rows.h"
#include "data/sources/data_files.h"

namespace graft::data {
namespace {

constexpr size_t kChunkRows = 64;       // Locking is rare at this size, and a small file still uses several threads.
constexpr size_t kChunksPerThread = 4;  // This limits how far the other threads get ahead of a slow chunk.

struct SkippedRow {
  std::string message;
};

struct PlacedRow : EncodedRow {
  std::string place;
};

// Consecutive rows of one file, encoded by one thread.
struct Chunk {
  size_t file = 0;
  std::vector<std::variant<Row, PlacedRow, SkippedRow>> rows;
  const Columns* columns = nullptr;
  std::vector<Notice> notices;  // The notices that the reader gave for these rows.
  std::exception_ptr error;     // The first error in this chunk.
  bool is_encoded = false;
};

template <class Step>
auto at_place(const Row& row, Step step) {
  try {
    return step();
  } catch (const UnreadPart& error) {
    throw UnreadPart("{}: {}", row.place, error.what());
  } catch (const InputError& error) {
    throw BadRow("{}: {}", row.place, error.what());
  }
}

// Threads take turns at the reader and the writer, and encode side by side. Chunks are written in file order, so
// neither the examples nor the warnings nor the error depend on the threads.
class RowEncoder {
 public:
  RowEncoder(const std::vector<fs::path>& files, const Columns& columns, const TextFormat* format,
             const DatasetOptions& options, TokenWriter& writer)
      : files_(files),
        columns_(columns),
        usual_columns_({.ignored = options.ignore_columns}),
        format_(format),
        options_(options),
        unseen_(options.columns_are_optional ? std::vector<Columns::Named>() : columns.named()),
        writer_(writer) {}

  void run() {
    {
      std::vector<std::jthread> others;
      for (int thread = 1; thread < options_.threads; ++thread) others.emplace_back([this] { work(); });
      work();
    }
    if (error_) std::rethrow_exception(error_);
    for (const auto& [file, text] : row_warnings_) record_notice({true, text}, file);
    if (writer_.count(Entry::kExample) == 0) refuse_empty();
    for (const auto& [column, option] : unseen_)
      throw InputError("{}: no row of {} has a column {:?}", option, files_name(), column);
    for (const size_t file : empty_files_) record_notice({true, files_[file].string() + ": has no rows to use"}, file);
  }

 private:
  void work() {
    std::unique_lock lock(mutex_);
    while (true) {
      has_room_.wait(lock,
                     [&] { return finished_ || chunks_.size() < kChunksPerThread * std::max(options_.threads, 1); });
      if (finished_) return;
      Chunk& chunk = chunks_.emplace_back(file_);
      attempt(chunk.error, [&] { fill(chunk); });
      if (chunk.error) finished_ = true;
      lock.unlock();
      // An encoding error replaces the reader's, because it is about an earlier row.
      attempt(chunk.error, [&] { encode(chunk); });
      lock.lock();
      chunk.is_encoded = true;
      if (chunk.error) finished_ = true;
      for (; !error_ && !chunks_.empty() && chunks_.front().is_encoded; chunks_.pop_front())
        attempt(error_, [&] { write(chunks_.front()); });
      if (error_) finished_ = true;
      has_room_.notify_all();
    }
  }

  template <class Step>
  static void attempt(std::exception_ptr& error, Step step) {
    try {
      step();
    } catch (...) {
      error = std::current_exception();
    }
  }

  void fill(Chunk& chunk) {
    if (reader_ == nullptr) {
      const ReadOptions reading{.is_known =
                                    [this](std::string_view name) {
                                      return columns_.is_known(name) ||
                                             (options_.columns_are_optional && usual_columns_.is_known(name));
                                    },
                                .is_ignored = [this](std::string_view name) { return columns_.ignored().names(name); },
                                .encoding = options_.encoding};
      reader_ = open_rows(files_[file_], reading,
                          [this](Notice notice) { chunks_.back().notices.push_back(std::move(notice)); });
    }
    while (read_row(chunk)) {
      if (chunk.rows.size() == kChunkRows) return;
    }
    if (file_columns_ == nullptr) empty_files_.push_back(file_);
    file_columns_ = nullptr;
    reader_.reset();
    if (++file_ == files_.size()) finished_ = true;
  }

  bool read_row(Chunk& chunk) {
    try {
      std::optional<Row> row = reader_->next();
      if (!row) return false;
      if (file_columns_ == nullptr)
        file_columns_ = options_.columns_are_optional && columns_.yields_to(usual_columns_, row->columns)
                            ? &usual_columns_
                            : &columns_;
      for (const Field& field : row->columns.get_ref<const Json::object_t&>()) {
        std::erase_if(unseen_,
                      [&](const Columns::Named& named) { return same_name(named.column, trimmed(field.first)); });
      }
      chunk.columns = file_columns_;
      chunk.rows.emplace_back(*std::move(row));
    } catch (const BadRow& error) {
      if (!options_.skip_bad_rows) throw;
      chunk.rows.emplace_back(SkippedRow{error.what()});
    }
    return true;
  }

  void encode(Chunk& chunk) const {
    PromptEncoder prompts;
    for (auto& entry : chunk.rows) {
      try {
        if (Row* row = std::get_if<Row>(&entry)) entry = encode(*row, chunk, prompts);
      } catch (const BadRow& error) {
        if (!options_.skip_bad_rows) throw;
        entry = SkippedRow{error.what()};
      }
    }
  }

  PlacedRow encode(Row& row, const Chunk& chunk, PromptEncoder& prompts) const {
    TextKind kind = row.is_continued ? TextKind::kUnfinishedRunningText : TextKind::kRunningText;
    if (format_extension(files_[chunk.file].string()) != ".txt") kind = TextKind::kRow;
    return at_place(row, [&]() -> PlacedRow {
      return {encode_row(std::move(row.columns), *chunk.columns, format_, options_, kind, prompts),
              std::move(row.place)};
    });
  }

  void write(const Chunk& chunk) {
    for (const Notice& notice : chunk.notices) record_notice(notice, chunk.file);
    if (chunk.error) std::rethrow_exception(chunk.error);
    for (const auto& entry : chunk.rows) {
      if (const auto* fault = std::get_if<SkippedRow>(&entry)) {
        if (first_fault_.empty()) first_fault_ = fault->message;
        writer_.add_text(Entry::kBad, fault->message, chunk.file);
        continue;
      }
      const auto& row = std::get<PlacedRow>(entry);
      if (row.is_prompt) {
        writer_.add_prompt(row.examples[0], row.reward_inputs, row.place, chunk.file);
        continue;
      }
      if (row.layout != nullptr) note_layout(row, chunk.file);
      for (const Example& example : row.examples) writer_.add_row(example, row.was_cut, row.place, chunk.file);
    }
  }

  // Warns if a row has a simpler layout than its file's first row. All of it is trained, but it may be damaged: a row
  // that has lost its instruction still reads as input + output.
  void note_layout(const PlacedRow& row, size_t file) {
    if (first_layout_.second == nullptr || first_layout_.first != file) first_layout_ = {file, row.layout};
    if (row.layout == first_layout_.second || !is_one_of(row.layout->main, {"input", "text"})) return;
    const std::string wording = fmt::format("this row is read as {}, but the file's first as {}", row.layout->name(),
                                            first_layout_.second->name());
    if (warnings_given_.insert(wording).second) row_warnings_.emplace_back(file, row.place + ": " + wording);
  }

  void record_notice(const Notice& notice, size_t file) {
    log_notice(notice);
    writer_.add_text(notice.is_warning ? Entry::kWarning : Entry::kNotice, notice.text, file);
  }

  [[noreturn]] void refuse_empty() const {
    if (!first_fault_.empty()) throw InputError("no row is left after skipping the bad ones: {}", first_fault_);
    if (writer_.count(Entry::kDropped) > 0) {
      throw InputError("{}: nothing to learn: every answer starts{} beyond the limit of {} tokens; raise {}",
                       files_name(), is_pair(options_.kind) ? ", or first differs from its pair's other," : "",
                       options_.length_limit(), spell("max-length"));
    }
    if (writer_.count(Entry::kBlank) > 0) {
      if (is_pair(options_.kind))
        throw InputError("{}: nothing to learn: every pair's answers are the same", files_name());
      throw InputError("{}: nothing to learn: every row is blank or has no trained token after its first",
                       files_name());
    }
    throw InputError("{}: has no rows", files_name());
  }

  std::string files_name() const {
    return files_.front().string() + (files_.size() > 1 ? fmt::format(" (and {} more)", files_.size() - 1) : "");
  }

  const std::vector<fs::path>& files_;
  const Columns& columns_;
  const Columns usual_columns_;  // Without the options that name columns.
  const TextFormat* format_;
  const DatasetOptions& options_;

  std::mutex mutex_;  // It guards all of the members below.
  std::condition_variable has_room_;
  std::deque<Chunk> chunks_;  // Read and not yet written. A deque doesn't move those that other threads are encoding.
  bool finished_ = false;
  std::exception_ptr error_;

  std::vector<Columns::Named> unseen_;  // The columns that an option names and that no row has had so far.
  std::vector<size_t> empty_files_;
  size_t file_ = 0;
  std::unique_ptr<RowReader> reader_;
  const Columns* file_columns_ = nullptr;  // Null until the file has given a row.

  TokenWriter& writer_;
  std::string first_fault_;
  std::pair<size_t, const Layout*> first_layout_;  // The current file's index, and the layout of its first row.
  std::set<std::string> warnings_given_;
  std::vector<std::pair<size_t, std::string>> row_warnings_;  // Each has its file's index. They are logged last.
};

}  // namespace

void encode_rows(const std::vector<fs::path>& files, const Columns& columns, const TextFormat* format,
                 const DatasetOptions& options, TokenWriter& writer) {
  RowEncoder(files, columns, format, options, writer).run();
}

}  // namespace graft::data
