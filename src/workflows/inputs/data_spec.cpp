#include "workflows/inputs/data_spec.h"

#include <charconv>
#include <cmath>
#include <numeric>

#include "base/log.h"
#include "base/plural.h"
#include "base/spelling.h"
#include "data/cache/token_cache.h"
#include "data/names.h"
#include "workflows/inputs/run_settings.h"

namespace graft::workflows {

bool is_stream(const std::string& source) {
  std::error_code missing;
  return source == "/dev/stdin" || source.starts_with("/dev/fd/") || source.starts_with("/proc/") ||
         fs::is_other(source, missing);
}

void DataSpec::declare(Options& options, const std::string& help_if_optional) {
  // A resumed run compares the tokenised rows instead of most of these options, so that the data may move.
  options.insert(
      options.end(),
      {{.name = "data",
        .target = &sources,
        .help = !help_if_optional.empty() ? help_if_optional
                                          : "JSON, Parquet, Arrow, CSV, xlsx or text: files, folders, globs, "
                                            "hf://owner/name[/path] or s3://bucket/key",
        .placeholder = "PATH",
        .required = help_if_optional.empty(),
        .affects_result = false},
       {.name = "columns",
        .target = &columns,
        .help = "Which columns hold what, where that isn't recognised: prompt=question,completion=answer",
        .placeholder = "MAP"},
       {.name = "prompt-template",
        .target = &prompt_template,
        .help = "Jinja that makes the prompt of a row's columns: '{{ subject }}: {{ body }}'",
        .placeholder = "JINJA",
        .affects_result = false},
       {.name = "completion-template",
        .target = &completion_template,
        .help = R"(Jinja that makes the answer of a row's columns: '{{ {"team": team} | tojson }}')",
        .placeholder = "JINJA",
        .affects_result = false},
       {.name = "ignore-columns",
        .target = &ignore_columns,
        .help = "Columns, and keys of chat turns, that may go unread; all allows any",
        .placeholder = "A,B|all",
        .affects_result = false},
       {.name = "encoding",
        .target = &encoding,
        .help = "The encoding of text files that are neither UTF-8 nor marked by a BOM, such as windows-1252",
        .placeholder = "NAME",
        .affects_result = false},
       {.name = "train-on", .target = &train_on, .help = "Which tokens are learned", .choices = {"answers", "all"}},
       {.name = "max-length",
        .target = &max_length,
        .help = "Cut longer rows on the right (default: rows are whole, up to the model's limit)",
        .placeholder = "N",
        .least = 2},
       {.name = "skip-bad-rows",
        .target = &skip_bad_rows,
        .help = "Count and list the rows that can't be read, instead of stopping at the first",
        .affects_result = false}});
}

void DataSpec::declare_weights(Options& options) {
  options.push_back(
      {.name = "data-weights",
       .target = &weights,
       .help = fmt::format("Each {} source's share of the rows (default: its own number of rows)", spell("data")),
       .placeholder = "W"});
}

std::vector<double> DataSpec::shares() const {
  if (!weights.empty() && weights.size() != sources.size()) {
    throw InputError("{} has {}, but {} has {}; give one for each", spell("data-weights"),
                     counted(weights.size(), "value"), spell("data"), counted(sources.size(), "source"));
  }
  std::vector<double> shares;
  for (const std::string& word : weights) {
    double& weight = shares.emplace_back();
    if (std::from_chars(word.data(), word.data() + word.size(), weight).ptr != word.data() + word.size() ||
        !std::isnormal(weight) || weight < 0) {
      throw InputError("{}: '{}' is not a number above 0", spell("data-weights"), word);
    }
  }
  const double total = std::reduce(shares.begin(), shares.end());
  for (double& share : shares) share /= total;
  return shares;
}

void DataSpec::remember(const fs::path& run) {
  const bool names_columns = !columns.empty() || !prompt_template.empty() || !completion_template.empty();
  Options options;
  declare(options);
  std::erase_if(options, [&](const Option& option) {
    if (data::is_one_of(option.name, {"columns", "prompt-template", "completion-template"})) return names_columns;
    // A column that the run left out may be one that the user now names.
    const bool is_remembered = option.name == "encoding" || (option.name == "ignore-columns" && !names_columns);
    return !option.value().is_null() || !is_remembered;
  });
  read_run_settings(run, options);
  columns_are_remembered = !names_columns;
}

data::DatasetOptions DataSpec::dataset_options(data::Split split, const model::Config& config, int64_t vocabulary,
                                               int threads) const {
  return {.columns = columns,
          .prompt_template = prompt_template,
          .completion_template = completion_template,
          .columns_are_optional = columns_are_remembered,
          .ignore_columns = ignore_columns,
          .encoding = encoding,
          .train_on = train_on == "all" ? data::TrainOn::kAll : data::TrainOn::kAnswers,
          .max_length = max_length,
          .model_length = config.max_positions,
          .vocabulary_size = vocabulary,
          .skip_bad_rows = skip_bad_rows,
          .threads = threads,
          .split = split,
          .cache = data::token_cache_folder(),
          .kind = kind};
}

data::Dataset DataSpec::load(const std::vector<std::string>& paths, data::Split split, const model::Config& config,
                             int64_t vocabulary, const std::optional<data::TextFormat>& format, int threads) const {
  if (train_on == "all" && (data::is_preference(kind) || kind == data::RowKind::kPrompts))
    throw InputError("{} is for answers that are imitated, and not compared; leave it out", spell("train-on", "all"));
  // RoPE has an angle for any position, so a longer context can be trained. Learned position embeddings have a fixed
  // number of rows.
  if (config.has_learned_positions() && max_length > config.max_positions) {
    throw InputError("{}: the model has only {} positions", spell("max-length", *max_length), config.max_positions);
  }
  data::Dataset dataset =
      data::load_dataset(paths, format ? &*format : nullptr, dataset_options(split, config, vocabulary, threads));
  const size_t listed = std::min(dataset.bad.size(), most_bad_rows_listed);
  for (size_t row = 0; row < listed; ++row) log::warn("skipped {}", dataset.bad[row]);
  if (listed < dataset.bad.size()) {
    log::warn("skipped {} more; `graft data --skip-bad-rows` lists them all", dataset.bad.size() - listed);
  }
  return dataset;
}

}  // namespace graft::workflows
