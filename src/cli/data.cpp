#include <fmt/ranges.h>
#include <unistd.h>

#include "base/log.h"
#include "base/plural.h"
#include "cli/commands.h"
#include "cli/printing.h"
#include "data/sequences.h"
#include "workflows/preview_data.h"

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

// Decodes a row. Its trained spans are in «», and green on a terminal.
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

// `side` is empty unless the example is one side of a preference row.
void show(const data::Example& example, const std::string& place, const std::string& side,
          const workflows::ModelText& text, bool json) {
  const bool is_prompt = example.size() > 0 && example.trained_tokens() == 0;
  const std::vector<data::Example> sequences = is_prompt ? std::vector{example} : example.sequences();
  for (size_t number = 1; const data::Example& sequence : sequences) {
    if (json) {
      fmt::print("{{\"input_ids\":[{}],\"labels\":[{}]{}}}\n", fmt::join(sequence.ids, ","),
                 fmt::join(sequence.labels, ","), side.empty() ? "" : fmt::format(R"(,"side":"{}")", side));
      continue;
    }
    const std::string which =
        sequences.size() > 1 ? fmt::format(", sequence {} of {}", number++, sequences.size()) : "";
    fmt::print("--- {}{}{}{}: {}, {}\n{}\n", place, side.empty() ? "" : ", ", side, which,
               counted(sequence.size(), "token"),
               is_prompt ? "which the model will answer" : fmt::format("{} trained", sequence.trained_tokens()),
               marked(sequence, text.format));
  }
}

}  // namespace

int data_command(Arguments arguments) {
  workflows::PreviewSpec spec;
  std::optional<int64_t> limit;
  bool json = false;
  const Option limit_option{
      .name = "limit", .target = &limit, .help = "Show only the first rows; all are still checked", .placeholder = "N"};
  const Options options = with_option(with_option(spec.options(), limit_option, "threads"),
                                      json_switch(json, "One line of input_ids and labels for each sequence"));
  const Usage usage{"data", "Shows each row as it would be trained, with the trained tokens in «».",
                    "graft data --model HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl --limit 3",
                    "model data limit"};
  if (!parse_options(usage, options, arguments)) return 0;

  const workflows::DataPreview preview = workflows::preview_data(spec);
  const data::Dataset& dataset = preview.training;
  const int64_t rows = std::ssize(dataset.examples);
  for (int64_t i = 0; i < std::min(rows, limit.value_or(rows)); ++i) {
    const data::Example example = dataset.examples[i];
    if (!data::is_preference(spec.objective.row_kind())) {
      show(example, dataset.places()[i], "", preview.text, json);
      continue;
    }
    for (const auto& [answer, name] :
         {std::pair(data::kLearnedPrompt, "prompt"), {data::kChosen, "chosen"}, {data::kRejected, "rejected"}})
      show(data::answer_of(example, answer), dataset.places()[i], name, preview.text, json);
  }
  if (json) {
    log::info("{}", preview.summary);
  } else {
    fmt::print("{}\n", preview.summary);
  }
  return 0;
}

}  // namespace graft::cli
