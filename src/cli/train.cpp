#include <fmt/ranges.h>
#include <malloc.h>

#include "base/log.h"
#include "base/progress.h"
#include "base/system.h"
#include "cli/commands.h"
#include "cli/exporting.h"
#include "cli/fine_tuning.h"
#include "cli/interrupt.h"
#include "cli/run_folder.h"
#include "model/adapter.h"
#include "model/loading.h"

namespace graft::cli {
namespace {

std::string plan_as_text(const FineTuning& run) {
  const train::MemoryPlan& plan = run.plan;
  const TrainOptions& options = run.options;
  std::string text = fmt::format("model:   {} ({}); {} trains {} parameters\n", run.base.name,
                                 run.decoder.config.family, options.method, plan.trained_parameters);
  text += fmt::format("data:    {}\n", data::summarize(run.training));
  if (!run.validation.examples.empty()) text += fmt::format("eval:    {}\n", data::summarize(run.validation));
  text += fmt::format("steps:   {} of {} rows, in micro-batches of up to {} tokens, recomputing {} of {} blocks\n",
                      run.loop.learning_rate.steps, options.batch_size, plan.micro_batch_tokens, plan.recomputed_blocks,
                      run.decoder.config.blocks);
  text += fmt::format("memory:  {} at the peak, of {} (frozen {}, trained {}, activations {}, program {})\n",
                      format_bytes(plan.peak_bytes()), format_bytes(run.budget_bytes), format_bytes(plan.frozen_bytes),
                      format_bytes(plan.trained_bytes), format_bytes(plan.activation_bytes),
                      format_bytes(plan.program_bytes));
  return text + fmt::format("compute: {}, {} threads", run.backend->description(), options.compute.thread_count());
}

Json plan_as_json(const FineTuning& run) {
  int64_t tokens = 0;
  int64_t trained_tokens = 0;
  for (const data::Example& example : run.training.examples) {
    tokens += example.size();
    trained_tokens += example.trained_tokens();
  }
  return {{"rows", run.training.examples.size()},
          {"tokens", tokens},
          {"trained_tokens", trained_tokens},
          {"steps", run.loop.learning_rate.steps},
          {"trained_parameters", run.plan.trained_parameters},
          {"micro_batch_tokens", run.plan.micro_batch_tokens},
          {"recomputed_blocks", run.plan.recomputed_blocks},
          {"planned_memory_bytes", run.plan.peak_bytes()},
          {"precision", run.options.compute.precision}};
}

std::string model_card(const FineTuning& run) {
  const TrainOptions& options = run.options;
  // The hub refuses a card whose base_model is a local path.
  const std::string base = run.base.revision.empty() ? "" : fmt::format("base_model: {}\n", Json(run.base.name).dump());
  std::string loading;
  if (options.quantized()) {
    loading += "It was trained against NF4 weights: load the base with `bnb_4bit_quant_type=\"nf4\"` and "
               "`bnb_4bit_use_double_quant=True`.\n\n";
  }
  if (const int64_t rows = run.decoder.config.vocabulary; rows > run.base_vocabulary && !options.full())
    loading += fmt::format("It has new tokens: call `resize_token_embeddings({})` on the base before loading it.\n\n", rows);
  return fmt::format(
      "---\n{}library_name: {}\npipeline_tag: text-generation\ntags: [graft, {}]\n---\n\n"
      "Fine-tuned with Graft ({}) on {} rows, from:\n\n    {}\n\n{}"
      "`run.yaml` has every setting. To try it, run this in its folder:\n\n    graft generate --model .\n",
      base, options.full() ? "transformers" : "peft", options.method, options.method, run.training.examples.size(),
      Json(run.base.name).dump(), loading);
}

void write_weights(FineTuning& run, const fs::path& folder) {
  if (run.options.full()) return model::save_decoder(run.decoder, run.base.path, folder);
  formats::write_peft_adapter(folder, run.adapter());
}

// A disk that is too small should say so now, not at the first checkpoint.
void warn_if_disk_is_short(const FineTuning& run) {
  const int64_t weights = run.plan.trained_parameters * 4;
  const int64_t needed =
      weights + (run.loop.patience > 0 ? 4 : 3) * weights * (run.checkpoint ? 1 : run.options.keep + 1);
  std::error_code unknown;
  const auto available = fs::space(run.options.output, unknown).available;
  if (!unknown && std::cmp_less(available, needed)) {
    log::warn("{} has {} free, but the result and the checkpoints may need {}", run.options.output,
              format_bytes(static_cast<int64_t>(available)), format_bytes(needed));
  }
}

train::LoopHooks data_hooks(const FineTuning& run, train::EpochSampler& sampler) {
  const auto rows = [&run, &sampler](int64_t step) {
    const uint64_t step_key = derive(derive(run.options.seed, "dropout"), step);
    std::vector<model::Row> chosen;
    for (const int64_t row : sampler.rows_of(step))
      chosen.push_back({&run.training.examples[row], derive(step_key, row)});
    return chosen;
  };
  const auto name_rows = [&run, &sampler](int64_t step) {
    std::vector<std::string> places;
    for (const int64_t row : sampler.rows_of(step)) places.push_back(run.training.places[row]);
    return fmt::format("{}", fmt::join(places, ", "));
  };
  return {.rows = rows, .name_rows = name_rows, .validation = run.validation.examples};
}

struct Outcome {
  int status = 0;
  Json json;
  std::string text;
};

Outcome finished(const FineTuning& run, const train::Loop::State& state) {
  Json result = plan_as_json(run);
  result.update({{"output", run.options.output},
                 {"steps", state.step},
                 {"loss", state.loss},
                 {"peak_memory_bytes", peak_memory()}});
  std::string text = fmt::format("Saved {} after {} steps: loss {:.4f}", run.options.output, state.step, state.loss);
  if (state.eval_loss) {
    result["eval_loss"] = *state.eval_loss;
    text += fmt::format(", validation loss {:.4f}", *state.eval_loss);
  }
  if (state.updates < state.step) text += fmt::format(", {} steps skipped", state.step - state.updates);
  return {0, result, text + ", peak memory " + format_bytes(peak_memory())};
}

Outcome fine_tune(FineTuning& run) {
  TrainOptions& options = run.options;
  const int64_t vocabulary = run.decoder.config.vocabulary;
  const Companions companions{run.text.folder, run.base.path, run.text.stops, vocabulary - run.base_vocabulary, vocabulary, to_yaml(options.of_run()), model_card(run)};
  const train::Checkpoints checkpoints(options.output, options.keep);
  const int64_t done = run.checkpoint ? run.checkpoint->step : 0;
  RunFolder folder(options.output);
  if (checkpoints.steps() != run.checkpoints_seen) {
    throw InputError("--output {}: another run saved a checkpoint there while this one started; start again",
                     options.output);
  }
  folder.start_metrics_after(done);
  checkpoints.set_aside_after(done);
  write_file(fs::path(options.output) / "run.yaml", companions.run_yaml);
  warn_if_disk_is_short(run);
  log::info("{}", plan_as_text(run));

  if (options.quantized()) model::quantize(run.decoder, *run.backend);
  run.decoder.refresh(*run.backend);
  const parallel::Group group;
  train::Trainer trainer(run.decoder,
                         options.full() ? run.decoder.base_parameters() : model::adapter_parameters(run.decoder),
                         *run.backend, group, run.plan);
  malloc_trim(0);  // The parameters have moved to the optimiser's buffer.

  const InterruptGuard interrupt;
  train::EpochSampler sampler = run.sampler();
  train::LoopHooks hooks = data_hooks(run, sampler);
  hooks.record = [&](const Json& line) { folder.record(line); };
  hooks.write_result = [&](const fs::path& into) {
    folder.sync_metrics();
    companions.write(into);
    write_weights(run, into);
  };
  hooks.weights_file = options.full() ? "model.safetensors" : formats::kAdapterWeightsFile;
  hooks.interrupted = [&] { return interrupt.signal() != 0; };
  hooks.run_state = run.run_state;

  train::Loop loop(trainer, checkpoints, run.loop, hooks);
  if (run.checkpoint) {
    loop.restore(*run.checkpoint);
    log::info("resuming from {}", run.checkpoint->folder.string());
  }
  if (!loop.run()) {
    log::info("stopped after step {} and saved a checkpoint; --resume continues", loop.state().step);
    return {128 + interrupt.signal()};
  }
  hooks.write_result(options.output);
  return finished(run, loop.state());
}

}  // namespace

int train_command(Arguments arguments) {
  TrainOptions options;
  const Usage usage{"train", "Fine-tunes a model with LoRA, QLoRA, DoRA, QDoRA or in full.",
                    "graft train --model HuggingFaceTB/SmolLM2-135M-Instruct --data train.jsonl --output runs/first"};
  if (!parse_options(usage, options.all(), arguments)) return 0;
  auto run = std::make_unique<FineTuning>(options);
  Outcome outcome = options.dry_run ? Outcome{0, plan_as_json(*run), plan_as_text(*run)} : fine_tune(*run);
  if (outcome.status != 0) return outcome.status;
  if (!options.export_target.empty() && !options.dry_run) {
    run.reset();  // The export has the memory to itself.
    log::info("saved {}; exporting it", options.output);
    const std::string folder = export_finished_run(options.export_target, options.output).string();
    outcome.json["export"] = folder;
    outcome.text += fmt::format("\nExported to {}", folder);
  }
  fmt::print("{}\n", options.json ? outcome.json.dump() : outcome.text);
  return 0;
}

}  // namespace graft::cli
