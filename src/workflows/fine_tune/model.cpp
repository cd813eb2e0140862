#include "workflows/fine_tune/model.h"

#include <fmt/ranges.h>

#include "base/checksum.h"
#include "base/log.h"
#include "base/random.h"
#include "base/spelling.h"
#include "model/adapters/new_tokens.h"
#include "model/adapters/starting.h"
#include "model/weights/identity.h"
#include "model/weights/loading.h"
#include "workflows/inputs/adapter_base.h"
#include "workflows/inputs/model_folder.h"
#include "workflows/run/planning.h"

namespace graft::workflows {
namespace {

// Downloads the base model. It reads the config first, so an unknown architecture is refused before the weights come.
hub::ModelFolder fetch_base(FineTuneSpec& spec) {
  const hub::ModelFolder base = find_base_model(spec.model);
  if (formats::holds_adapter(base.path) && !fs::exists(base.path / "config.json"))
    throw InputError("{}: is an adapter; give its base as {}, and it as {}", spell("model", spec.model), spell("model"),
                     spell("init-adapter"));
  if (spec.full()) check_can_train_whole(base.path, spec.model, spell("method", "full"));
  spec.model = base.pinned();
  return find_model(spec.model);
}

// Gives the model a new adapter, or the starting adapter. Returns the starting adapter's folder, if there is one.
fs::path attach_adapter(LoadedModel& loaded, FineTuneSpec& spec) {
  ModelToTrain& trained = loaded.trained;
  const model::Decoder& decoder = trained.decoder;
  std::optional<formats::PeftAdapter> start;
  hub::ModelFolder folder;
  if (!spec.adapter.init_adapter.empty()) {
    folder = find_model(spec.adapter.init_adapter);
    start = formats::read_peft_adapter(folder.path);
    spec.adapter.init_adapter = folder.pinned();
    loaded.starting_adapter_checksum = file_checksum(start->place);
  }
  if (spec.method.empty()) {
    const bool nf4 = start && trained_on_nf4(folder.path).value_or(false);
    spec.method = std::string(nf4 ? "q" : "") + (start && start->config.dora ? "dora" : "lora");
  }
  if (decoder.config.is_bitsandbytes() && !spec.quantized()) spec.method = "q" + spec.method;
  if (decoder.config.is_quantized_gguf() && spec.quantized()) {
    log::info("the base is in {} already, and stays so", decoder.config.quantization.name);
    spec.method.erase(0, 1);
  }
  trained.quantized = spec.quantized();

  // The method either was chosen or follows the starting adapter, so only different weights can be refused.
  const BaseInUse in_use{.name = loaded.base.name,
                         .weights = model::identify(decoder),
                         .nf4 = trained.quantized,
                         .quantization_was_chosen = true,
                         .may_differ = spec.allow_different_base,
                         .four_bit_format = four_bit_format_of(loaded.base.path)};
  if (const auto difference = start ? check_adapter_base(folder.path, in_use) : std::nullopt)
    log::warn("{}: {}", spell("init-adapter"), *difference);
  formats::LoraConfig lora = spec.adapter.resolve(spec.method.ends_with("dora"), start ? &start->config : nullptr);
  trained.adapter = start ? model::continue_adapter(decoder, *start, lora.dropout, lora)
                          : model::start_adapter(decoder, lora, derive(spec.seed, "adapter"), spec.adapter.blocks());
  trained.peft = formats::PeftAdapter{
      .config = lora,
      .base_model = loaded.base.name,
      .base_revision = loaded.base.revision,
      .base_is_transposed = decoder.config.transposed_weights,
      .place = "the adapter",
      .base_record = formats::BaseRecord{in_use.weights, trained.quantized, in_use.four_bit_format == "FP4"}};
  for (const model::Projection* each : decoder.projections()) {
    if (trained.quantized && trained.adapter.saves(each->name + ".weight"))
      throw InputError("modules_to_save names {}, which {} keeps in {}", each->name, spell("method", spec.method),
                       in_use.four_bit_format);
  }
  return folder.path;
}

// Grows the embedding for the tokens that were added to the tokenizer, and makes their rows train.
void add_new_tokens(LoadedModel& loaded, const FineTuneSpec& spec) {
  ModelToTrain& trained = loaded.trained;
  model::NewTokens tokens{.first_new = trained.vocabulary(), .vocabulary = trained.vocabulary()};
  if (loaded.text.format) {
    const text::Tokenizer& tokenizer = loaded.text.format->tokenizer;
    tokens.first_new = loaded.text.first_new_token;
    for (int64_t id = tokens.first_new; id < tokenizer.size(); ++id) tokens.ids.push_back(id);
    for (const std::string& token : spec.text.add_tokens) {
      // The vocabulary may spell the token otherwise: " the" is "Ġthe".
      const auto id = tokenizer.find(token);
      tokens.ids.push_back(id ? *id : tokenizer.encode(token, text::Tokenizer::Specials::kNone).ids.back());
    }
  }
  for (const int64_t id : tokens.ids) tokens.vocabulary = std::max(tokens.vocabulary, id + 1);
  tokens.vocabulary = kernels::round_up(tokens.vocabulary, spec.embedding_multiple.value_or(1));
  if (tokens.ids.empty() && tokens.vocabulary == trained.vocabulary()) return;
  if (trained.peft) {
    model::add_tokens(trained.adapter, trained.decoder, tokens, trained.peft->config);
  } else {
    model::add_tokens(trained.decoder, tokens);
  }
}

std::string list_tokens(std::span<const int64_t> ids, const std::optional<data::TextFormat>& format) {
  constexpr size_t kMostNamed = 8;
  std::vector<std::string> names;
  for (const int64_t id : ids.first(std::min(ids.size(), kMostNamed))) {
    const std::string token = format ? format->tokenizer.decode({static_cast<int32_t>(id)}) : "";
    names.push_back(token.empty() ? fmt::format("id {}", id) : fmt::format("{:?}", token));
  }
  return fmt::format("{}{}", fmt::join(names, ", "), ids.size() > kMostNamed ? " ..." : "");
}

}  // namespace

LoadedModel load_for_fine_tuning(FineTuneSpec& spec, parallel::Groups groups) {
  const hub::ModelFolder base = fetch_base(spec);
  LoadedModel loaded{.trained = {.decoder = load_base(base.path)}, .base = base};
  model::Decoder& decoder = loaded.trained.decoder;
  configure_for_training(decoder, spec.run, groups, spec.full());
  loaded.base_vocabulary = decoder.config.vocabulary;
  loaded.base_fingerprint = fmt::format("{:016x}", model::fingerprint(decoder));
  const fs::path starting_adapter = spec.full() ? fs::path() : attach_adapter(loaded, spec);
  loaded.text = load_model_text(base.path, starting_adapter, spec.text);
  spec.text.chat_template = loaded.text.template_name;
  add_new_tokens(loaded, spec);
  return loaded;
}

void train_unlearned_tokens(LoadedModel& model, const DataSurvey& training, const FineTuneSpec& spec,
                            const Start& start) {
  const model::Decoder& decoder = model.trained.decoder;
  model::Adapter& adapter = model.trained.adapter;
  std::optional<formats::PeftAdapter>& peft = model.trained.peft;
  const std::optional<data::TextFormat>& format = model.text.format;
  const std::string& head = decoder.vocabulary.head.name;
  if (!peft || adapter.low_rank(head) != nullptr || peft->config.saves(decoder.config.names.loaded_name(head))) return;
  std::vector<int64_t> ids = model::untrained_tokens(decoder, adapter, training.ids);
  const auto is_taught = [&](int64_t id) { return training.is_trained[id]; };
  const auto is_marker = [&](int64_t id) { return format && format->tokenizer.is_added(static_cast<int32_t>(id)); };
  if (std::ranges::none_of(ids, is_taught)) return;
  std::erase_if(ids, [&](int64_t id) { return !is_taught(id) && !is_marker(id); });

  // A checkpoint has optimiser state only for the rows that it trained, and torchtune trains no such rows.
  const bool resumes_without_them =
      start.checkpoint &&
      formats::read_peft_adapter(start.checkpoint->folder).config.token_ids == peft->config.token_ids;
  if (spec.recipe || resumes_without_them) {
    log::warn("the base model never learned {}, and this run keeps their rows frozen; a new `graft train` trains them",
              list_tokens(ids, format));
    return;
  }
  log::info("the base model never learned {}, so their rows train too", list_tokens(ids, format));
  const int64_t vocabulary = model.trained.vocabulary();
  model::add_tokens(adapter, decoder, {.ids = ids, .first_new = vocabulary, .vocabulary = vocabulary}, peft->config);
}

}  // namespace graft::workflows
