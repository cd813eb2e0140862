#include <fmt/ranges.h>
#include <unistd.h>

#include "base/log.h"
#include "base/system.h"
#include "cli/commands.h"
#include "cli/data_options.h"
#include "cli/model_text.h"
#include "cli/threads_option.h"
#include "data/report.h"
#include "hub/hub.h"

namespace graft::cli {
namespace {

// A row's text is data: its control characters must not drive the terminal.
std::string printable(const std::string& text) {
  std::string shown;
  for (const char byte : text) {
    const bool control = static_cast<unsigned char>(byte) < ' ' && byte != '\n' && byte != '\t';
    shown += control ? fmt::format("\\x{:02x}", byte) : std::string(1, byte);
  }
  return shown;
}

// Trained runs are in «», and green on a terminal.
std::string marked(const data::Example& example, const std::optional<data::TextFormat>& format) {
  const bool color = isatty(STDOUT_FILENO) == 1;
  std::string text;
  for (int64_t begin = 0, end = 0; begin < example.size(); begin = end) {
    const bool trained = example.labels[begin] != data::kIgnored;
    while (end < example.size() && (example.labels[end] != data::kIgnored) == trained) ++end;
    const std::vector<int32_t> ids(example.ids.begin() + begin, example.ids.begin() + end);
    const std::string piece =
        format ? printable(format->tokenizer.decode(ids)) : fmt::format(" {} ", fmt::join(ids, " "));
    text += !trained ? piece : color ? "\033[32m«" + piece + "»\033[0m" : "«" + piece + "»";
  }
  return text;
}

}  // namespace

int data_command(Arguments arguments) {
  std::string model;
  DataOptions input{.most_bad_rows_listed = SIZE_MAX};
  std::vector<std::string> eval_data;
  TextOptions text;
  std::optional<int64_t> threads, limit;
  bool json = false;
  Options options = {{.name = "model",
                      .target = &model,
                      .help = "A folder, [hf://]owner/name[@revision] or s3://bucket/folder",
                      .placeholder = "MODEL",
                      .required = true}};
  input.declare(options);
  input.declare_weights(options);
  text.declare_template(options);
  text.declare_tokens(options);
  options.insert(options.end(),
                 {{.name = "eval-data",
                   .target = &eval_data,
                   .help = "Validation data, to check and to compare with --data",
                   .placeholder = "PATH"},
                  {.name = "limit",
                   .target = &limit,
                   .help = "Show only the first rows; all are still checked",
                   .placeholder = "N"},
                  threads_option(threads),
                  {.name = "json", .target = &json, .help = "One line of input_ids and labels for each sequence"}});
  const Usage usage{"data", "Shows each row as it would be trained, with the trained tokens in «».",
                    "graft data --model HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl --limit 3"};
  if (!parse_options(usage, options, arguments)) return 0;

  const fs::path folder = hub::resolve_model(model, hub::ModelFiles::kWithoutWeights).path;
  model::Config config = model::read_config(folder);
  const ModelText model_text = load_model_text(folder, {}, text);
  const std::optional<data::TextFormat>& format = model_text.format;
  if (format && format->tokenizer.size() > model_text.first_new_token)
    config.vocabulary = std::max<int64_t>(config.vocabulary, format->tokenizer.size());
  const auto load = [&](const std::vector<std::string>& sources, data::Split split) {
    return input.load(sources, split, config, format, static_cast<int>(threads.value_or(usable_cores())));
  };
  const std::vector<double> shares = input.shares();
  const data::Dataset dataset = load(input.data, data::Split::kTrain);
  std::string report = data::report(dataset) + data::report_shares(dataset, input.data, shares);
  if (!eval_data.empty()) {
    const data::Dataset validation = load(eval_data, data::Split::kValidation);
    report += "validation: " + data::report(validation) + data::report_overlap(dataset, validation);
  }
  report.pop_back();
  const int64_t rows = std::ssize(dataset.examples);
  for (int64_t i = 0; i < std::min(rows, limit.value_or(rows)); ++i) {
    const std::vector<data::Example> sequences = dataset.examples[i].sequences();
    for (size_t number = 1; const data::Example& sequence : sequences) {
      if (json) {
        fmt::print("{{\"input_ids\":[{}],\"labels\":[{}]}}\n", fmt::join(sequence.ids, ","),
                   fmt::join(sequence.labels, ","));
        continue;
      }
      const std::string which =
          sequences.size() > 1 ? fmt::format(", sequence {} of {}", number++, sequences.size()) : "";
      fmt::print("--- {}{}: {} tokens, {} trained\n{}\n", dataset.places()[i], which, sequence.size(),
                 sequence.trained_tokens(), marked(sequence, format));
    }
  }
  if (json) {
    log::info("{}", report);
  } else {
    fmt::print("{}\n", report);
  }
  return 0;
}

}  // namespace graft::cli
