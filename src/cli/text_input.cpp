#include "cli/text_input.h"

#include <set>

#include "base/settings.h"

namespace graft::cli {
namespace {

std::optional<data::TextFormat> load_text_format(const fs::path& folder) {
  const auto has = [&](const char* name) { return fs::exists(folder / name); };
  if (!has("tokenizer.json") && !has("vocab.json") && !has("tokenizer.model")) return std::nullopt;
  const auto tokenizer = text::Tokenizer::load(folder);
  return data::TextFormat{tokenizer, text::ChatTemplate::load(folder, tokenizer)};
}

void add_named_stops(const fs::path& folder, std::set<int32_t>& tokens) {
  for (const char* name : {"generation_config.json", "config.json"}) {
    if (!fs::exists(folder / name)) continue;
    const Settings settings = Settings::read(folder / name);
    for (const Json& id : settings.json().value("eos_token_id", Json())) {  // A number iterates as a list of one.
      settings.require(id.is_number_integer(), "eos_token_id", "a token id or a list of them");
      tokens.insert(id.get<int32_t>());
    }
  }
}

}  // namespace

ModelText load_model_text(const fs::path& base, const fs::path& adapter) {
  ModelText text{adapter.empty() ? std::nullopt : load_text_format(adapter), adapter};
  if (!text.format || !text.format->chat_template) {
    auto of_base = load_text_format(base);
    if (!text.format || (of_base && of_base->chat_template)) text = {std::move(of_base), base};
  }
  if (!text.format) return text;

  std::set<int32_t> tokens;
  add_named_stops(base, tokens);
  if (!adapter.empty()) add_named_stops(adapter, tokens);
  const data::TextFormat& format = *text.format;
  const auto& eos = format.tokenizer.special_tokens().eos;
  for (const auto id : {eos ? format.tokenizer.find(*eos) : std::nullopt,
                        format.chat_template ? format.chat_template->end_of_turn() : std::nullopt}) {
    if (id) tokens.insert(*id);
  }
  text.stops.assign(tokens.begin(), tokens.end());
  return text;
}

void DataOptions::declare(Options& options) {
  // A resumed run compares the tokens that these lead to, so that data may move.
  options.insert(
      options.end(),
      {{.name = "data",
        .target = &data,
        .help = "JSON, JSON Lines or Parquet: files, folders, globs or hf://owner/name[/path]",
        .placeholder = "PATH",
        .required = true,
        .affects_result = false},
       {.name = "columns",
        .target = &columns,
        .help = "For rows whose shape isn't recognised: prompt=question,completion=answer",
        .placeholder = "MAP"},
       {.name = "train-on", .target = &train_on, .help = "Which tokens are learned", .choices = {"answers", "all"}},
       {.name = "max-length",
        .target = &max_length,
        .help = "Longer rows are cut on the right (default: 2048, or the model's limit)",
        .placeholder = "N",
        .least = 2}});
}

data::Dataset DataOptions::load(const std::vector<std::string>& sources, data::Split split, const model::Config& config,
                                const std::optional<data::TextFormat>& format, int threads) {
  constexpr int64_t kUsualMaxLength = 2048;
  if (!max_length) max_length = std::min(kUsualMaxLength, config.max_positions);
  // RoPE has an angle for any position, so a longer context can be taught; a learned table just ends.
  if (!config.rope && *max_length > config.max_positions) {
    throw InputError("--max-length {}: the model has only {} positions", *max_length, config.max_positions);
  }
  return data::load_dataset(sources, format ? &*format : nullptr,
                            {columns, train_on == "all" ? data::TrainOn::kAll : data::TrainOn::kAnswers, *max_length,
                             config.vocabulary, threads, split});
}

}  // namespace graft::cli
