#include "frontends/torchtune/dataset/samples.h"

#include <future>

#include "base/error.h"
#include "base/log.h"
#include "base/plural.h"
#include "data/report.h"
#include "frontends/torchtune/dataset/order.h"
#include "frontends/torchtune/dataset/prompt_layout.h"
#include "frontends/torchtune/dataset/source_rows.h"

namespace graft::torchtune {
namespace {

constexpr size_t kRowsEncodedAtOnce = 4096;

// torchtune shuffles and counts samples. A sample is one row, or with `packed` the rows of one pack. A packed row
// attends only to itself, so Graft keeps it as a separate row, and needs no padding.
struct Samples {
  data::Dataset dataset;
  std::vector<int64_t> starts;  // The index of each sample's first example. A sample may have no examples.
};

class SampleWriter {
 public:
  SampleWriter(const Recipe& recipe, const PromptLayout& layout, int64_t vocabulary, int threads)
      : layout_(layout),
        max_length_(recipe.tokenizer.max_seq_len.value_or(0)),
        vocabulary_(vocabulary),
        threads_(threads) {}

  void add(const DatasetSettings& settings) {
    const std::vector<std::string> columns = columns_to_read(settings);
    const auto is_read = [&](std::string_view name) { return std::ranges::count(columns, name) > 0; };
    const auto is_ignored = [&](std::string_view name) {
      return !is_read(name) &&
             (settings.has_column_map || settings.ignored.allows_all() || settings.ignored.names(name));
    };
    const data::ReadOptions reading{
        .is_known = is_read, .is_ignored = is_ignored, .has_encoding_flag = false, .has_skip_flag = false};
    std::vector<data::Row> rows;
    bool is_first = true;
    read_rows(settings.source, reading, [&](data::Row row) {
      if (std::exchange(is_first, false) && settings.has_column_map) {
        for (const char* name : {"instruction", "context"}) {
          if (row.columns.contains(name) && !is_read(name))
            log::warn("{}.column_map leaves out the `{}` column, so the model won't see it", settings.source.key, name);
        }
      }
      rows.push_back(std::move(row));
      if (rows.size() == kRowsEncodedAtOnce) pack(std::exchange(rows, {}), settings);
    });
    pack(std::move(rows), settings);
    write_last_row();
    room_ = 0;
  }

  Samples finish() && { return {data::Dataset::written_by(std::move(writer_), max_length_), std::move(starts_)}; }

 private:
  void pack(std::vector<data::Row> rows, const DatasetSettings& settings) {
    std::vector<PromptLayout::Sample> encoded = encode(rows, settings);
    for (size_t i = 0; i < rows.size(); ++i) {
      const data::Example& example = encoded[i].example;
      const bool fits = example.size() <= room_;
      // In a pack, a row's first token is predicted from the row before.
      if (const int32_t label = example.labels[0]; fits && label != data::kIgnored) {
        last_->example.ids.push_back(label);
        last_->example.labels.push_back(label);
      }
      write_last_row();
      if (!fits) {
        starts_.push_back(writer_.count(data::Entry::kExample));
        room_ = settings.packed ? max_length_ : 0;
      }
      room_ -= example.size();
      last_ = std::move(encoded[i]);
      last_place_ = std::move(rows[i].place);
    }
  }

  void write_last_row() {
    if (!last_) return;
    last_->example.labels[0] = data::kIgnored;
    writer_.add_row(last_->example, last_->cut, last_place_);
    last_.reset();
  }

  PromptLayout::Sample encode_turns(const Json& columns, const DatasetSettings& settings) const {
    PromptLayout::Sample sample = layout_.encode(read_turns(columns, settings));
    if (const int32_t largest = std::ranges::max(sample.example.ids); largest >= vocabulary_)
      throw InputError("has token {}, but the model has only {}; tokenizer.path must be this model's", largest,
                       vocabulary_);
    return sample;
  }

  // A pair that is left with an empty answer has no trained token, and so is dropped.
  PromptLayout::Sample encode_pair(const Json& columns, DatasetSettings settings) const {
    PromptLayout::Sample chosen = encode_turns(columns, settings);
    std::swap(settings.columns.at(settings.is_chat() ? "messages" : "output"), settings.rejected_column);
    PromptLayout::Sample rejected = encode_turns(columns, settings);
    chosen.example.labels[0] = rejected.example.labels[0] = data::kIgnored;
    const bool cut = chosen.cut || rejected.cut;
    if (chosen.example.trained_tokens() == 0 || rejected.example.trained_tokens() == 0)
      return {chosen.example.context(1), cut};
    chosen.example.add_answer(rejected.example, data::kRejected);
    return {std::move(chosen.example), cut};
  }

  PromptLayout::Sample encode(data::Row& row, const DatasetSettings& settings) const {
    try {
      const Json columns = std::exchange(row.columns, {});
      return settings.rejected_column.empty() ? encode_turns(columns, settings) : encode_pair(columns, settings);
    } catch (const InputError& error) {
      throw InputError("{}: {}", row.place, error.what());
    }
  }

  // Each thread takes a run of rows and they are awaited in order, so an error is the first bad row's.
  std::vector<PromptLayout::Sample> encode(std::vector<data::Row>& rows, const DatasetSettings& settings) const {
    std::vector<PromptLayout::Sample> encoded(rows.size());
    std::vector<std::future<void>> parts;
    parts.reserve(threads_);
    for (size_t part = 0; part < threads_; ++part) {
      parts.push_back(std::async(std::launch::async, [&, part] {
        for (size_t i = rows.size() * part / threads_; i < rows.size() * (part + 1) / threads_; ++i)
          encoded[i] = encode(rows[i], settings);
      }));
    }
    for (std::future<void>& part : parts) part.get();
    return encoded;
  }

  const PromptLayout& layout_;
  int64_t max_length_;
  int64_t vocabulary_;
  size_t threads_;
  data::TokenWriter writer_;
  std::vector<int64_t> starts_;
  int64_t room_ = 0;                          // The free tokens in the current pack.
  std::optional<PromptLayout::Sample> last_;  // The last row is held back, as the next may give it a target.
  std::string last_place_;
};

}  // namespace

workflows::TrainingData load_training_data(const Recipe& recipe, int64_t vocabulary, int64_t data_ranks, int threads) {
  const PromptLayout layout(recipe.tokenizer);
  const auto load = [&](const std::vector<DatasetSettings>& datasets) {
    SampleWriter writer(recipe, layout, vocabulary, threads);
    for (const DatasetSettings& dataset : datasets) writer.add(dataset);
    Samples samples = std::move(writer).finish();
    if (!datasets.empty() && samples.dataset.examples.empty()) {
      throw InputError("{}: nothing to learn: no row has an answer{}", datasets[0].source.key,
                       samples.dataset.dropped.empty() ? "" : " within tokenizer.max_seq_len; raise it");
    }
    return samples;
  };
  Samples training = load(recipe.datasets);
  SampleOrder order(recipe, std::ssize(training.starts), data_ranks);
  if (order.steps_per_epoch() == 0) {
    throw InputError(
        "dataset: its {} can't fill one step of batch_size {} x gradient_accumulation_steps {} x {}, and a short step "
        "is dropped; lower those, or add data",
        counted(training.starts.size(), recipe.datasets[0].packed ? "pack" : "row"), recipe.batch_size,
        recipe.accumulation, counted(data_ranks, "rank"));
  }
  training.starts.push_back(std::ssize(training.dataset.examples));
  workflows::TrainingData loaded{std::move(training.dataset), load(recipe.validation).dataset, order.steps_per_epoch()};
  loaded.rows_of = [order, starts = std::move(training.starts)](int64_t step) mutable {
    std::vector<int64_t> rows;
    for (const int64_t sample : order.samples_of(step)) {
      for (int64_t row = starts[sample]; row < starts[sample + 1]; ++row) rows.push_back(row);
    }
    return rows;
  };
  const bool has_idle_rows = !loaded.training.dropped.empty() || !loaded.training.blank.empty();
  for (int64_t step = 1; has_idle_rows && step <= recipe.epochs * loaded.steps_per_epoch; ++step) {
    if (loaded.rows_of(step).empty()) {
      throw InputError(
          "dataset: no row of step {} has anything to learn ({}); raise tokenizer.max_seq_len or batch_size", step,
          data::summarize(loaded.training));
    }
  }
  return loaded;
}

}  // namespace graft::torchtune
