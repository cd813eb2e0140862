#include "workflows/pretrain/pretrain.h"

#include <fmt/ranges.h>

#include "base/checksum.h"
#include "base/log.h"
#include "base/plural.h"
#include "base/random.h"
#include "base/spelling.h"
#include "data/corpus/samples.h"
#include "data/dataset.h"
#include "options/option_file.h"
#include "workflows/pretrain/model.h"
#include "workflows/run/memory.h"
#include "workflows/run/planning.h"
#include "workflows/run/resuming.h"

namespace graft::workflows {
namespace {

constexpr std::string_view kPretrainCommand = "pretrain";

// Returns the number of samples in a step. If the spec leaves it open, a resumed run keeps its own.
int64_t resolve_batch_size(PretrainSpec& spec, const Start& start, int64_t data_ranks) {
  if (start.checkpoint) {
    const Json& earlier = earlier_settings(kPretrainCommand, *start.checkpoint);
    if (!spec.global_batch_size) spec.global_batch_size = earlier.at("global-batch-size");
  }
  const int64_t micro_batch = spec.micro_batch_size.value_or(1);
  const int64_t batch_size = spec.global_batch_size.value_or(micro_batch * data_ranks);
  if (batch_size % (micro_batch * data_ranks) != 0) {
    throw InputError("{} must be a multiple of {} times {}", spell("global-batch-size", batch_size),
                     spell("micro-batch-size", micro_batch), counted(data_ranks, "data-parallel rank"));
  }
  spec.global_batch_size = batch_size;
  return batch_size;
}

// Also makes the corpus's paths absolute, so that run.yaml means the same from any folder.
data::Corpus open_spec_corpus(PretrainSpec& spec, int64_t steps, int64_t vocabulary) {
  const int64_t batch_size = *spec.global_batch_size;
  const int64_t samples_per_evaluation = spec.eval_iters * batch_size;
  const int64_t validations = steps / spec.eval_interval + 1;
  data::Corpus corpus = data::open_corpus(
      {.data_path = spec.data_path,
       .split = spec.split,
       .sequence_length = *spec.seq_length,
       .vocabulary = vocabulary,
       .seed = spec.seed,
       .samples = {steps * batch_size, validations * samples_per_evaluation, samples_per_evaluation}});
  for (std::string& word : spec.data_path) {
    if (fs::exists(word + ".idx") || fs::is_regular_file(word)) word = fs::absolute(word).lexically_normal();
  }
  return corpus;
}

// One split of a corpus, as examples. Every token but the first is a label.
struct SplitExamples {
  data::CorpusSamples samples;
  std::optional<int64_t> masked_after;  // The token after one with this id has no label.

  SplitExamples(const data::CorpusSamples& split, const PretrainSpec& spec)
      : samples(split), masked_after(spec.eod_mask_loss ? spec.eod_id : std::nullopt) {}

  data::Example at(int64_t index) const {
    data::Example example;
    example.labels = example.ids = samples[index];
    example.labels[0] = data::kIgnored;
    for (int64_t i = 0; masked_after && i + 1 < example.size(); ++i) {
      if (example.ids[i] == *masked_after) example.labels[i + 1] = data::kIgnored;
    }
    return example;
  }

  train::Examples range(int64_t first, int64_t count) const {
    return {static_cast<size_t>(count), [*this, first](size_t i) { return at(first + static_cast<int64_t>(i)); }};
  }
};

RowSource corpus_row_source(const data::Corpus& corpus, const PretrainSpec& spec) {
  const int64_t batch_size = *spec.global_batch_size;
  const int64_t samples_per_evaluation = spec.eval_iters * batch_size;
  RowSource source;
  source.training = [split = SplitExamples(corpus.training, spec), batch_size, seed = spec.seed](int64_t step) {
    const uint64_t step_key = derive(derive(seed, "dropout"), step);
    return train::StepRows(split.range((step - 1) * batch_size, batch_size),
                           [step_key](size_t i) { return derive(step_key, i); });
  };
  source.name_rows = [batch_size](int64_t step) {
    return fmt::format("samples {} to {}", (step - 1) * batch_size, step * batch_size - 1);
  };
  if (corpus.validation.size() > 0) {
    // As in Megatron, each validation takes the samples after those of the one before.
    source.validation = [split = SplitExamples(corpus.validation, spec), samples_per_evaluation,
                         interval = spec.eval_interval](int64_t step) {
      const int64_t earlier_validations = (step - 1) / interval;
      return split.range(earlier_validations * samples_per_evaluation, samples_per_evaluation);
    };
  }
  if (corpus.test.size() > 0) source.test.emplace(SplitExamples(corpus.test, spec).range(0, samples_per_evaluation));
  source.annotate_step = [batch_size, length = *spec.seq_length](Json& line) {
    line["tokens"] = batch_size * length;  // A sample's last token is only a target, so it doesn't count.
    line["consumed_samples"] = line["step"].get<int64_t>() * batch_size;
  };
  return source;
}

// As in Megatron, a resumed run whose schedule differs from the checkpoint's must say which of them to follow.
train::MegatronSchedule choose_schedule(const PretrainSpec& spec, int64_t steps, const Start& start) {
  train::MegatronSchedule given = spec.schedule(steps, *spec.global_batch_size);
  if (!start.checkpoint) return given;
  const Json& earlier = start.checkpoint->state.at("run").at("schedule");
  auto chosen = spec.use_checkpoint_scheduler ? earlier.get<train::MegatronSchedule>() : given;
  const Json values = chosen;
  std::vector<std::string> changes;
  for (const auto& [name, value] : values.items()) {
    if (const Json& old_value = earlier.at(name); value != old_value)
      changes.push_back(fmt::format("{} was {} and is {}", name, old_value.dump(), value.dump()));
  }
  if (!changes.empty() && !spec.override_scheduler) {
    throw InputError("{} has another schedule (its lengths are in samples): {}. Choose with {} or {}",
                     start.checkpoint->folder.string(), fmt::join(changes, "; "), spell("override-opt_param-scheduler"),
                     spell("use-checkpoint-opt_param-scheduler"));
  }
  return chosen;
}

train::LoopSettings loop_settings_of(const PretrainSpec& spec, int64_t steps, const train::MegatronSchedule& schedule) {
  train::LoopSettings settings{.steps = steps,
                               .clip = spec.run.clip_grad,
                               .eval_every = spec.eval_interval,
                               .save_every = spec.run.save_every.value_or(0)};
  settings.update = [schedule, adam = spec.adam, batch_size = *spec.global_batch_size](int64_t, int64_t updates) {
    const auto samples = static_cast<double>(updates * batch_size);
    kernels::AdamWStep next = adam;
    next.lr = schedule.lr(samples);
    next.weight_decay = schedule.weight_decay(samples);
    return next;
  };
  if (spec.run.compute.precision == "fp16") settings.scaler = spec.scaler;
  if (spec.loss_scale) settings.scaler = {.scale = *spec.loss_scale, .window = 0};
  return settings;
}

// Returns a checksum of the order of the samples, and warns if a resumed run had another order. It covers only the
// first samples, which are enough to reach every corpus of a blend.
Json identify_order(const SplitExamples& training, int64_t run_samples, const Start& start) {
  constexpr int64_t kSamples = 1024;
  const auto order_of = [&](int64_t count) -> Json {
    uint64_t hash = 0;
    for (int64_t i = 0; i < std::min(count, training.samples.size()); ++i)
      hash = checksum(fmt::format("{:016x}", data::checksum_of(training.at(i))), hash);
    return {{"samples", count}, {"checksum", fmt::format("{:016x}", hash)}};
  };
  Json order = order_of(std::min(kSamples, run_samples));
  if (!start.checkpoint) return order;
  if (const Json& earlier = start.checkpoint->state.at("run").at("order"); earlier != order_of(earlier.at("samples")))
    log::warn("the new {} spans another number of epochs, so as in Megatron the samples are in a new order",
              spell("train-iters"));
  return order;
}

std::string pretraining_card(const data::Corpus& corpus) {
  return fmt::format(
      "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags: [graft]\n---\n\n"
      "Pretrained with Graft on {}.\n\n`run.yaml` has every setting. To try it, run this in its folder:\n\n"
      "    graft generate --model . --raw --prompt Once\n",
      corpus.summary);
}

Report describe_pretraining(const PretrainSpec& spec, const model::Config& config, const data::Corpus& corpus,
                            int64_t steps) {
  const int64_t batch_size = *spec.global_batch_size;
  const int64_t length = *spec.seq_length;
  return {.json = {{"samples", steps * batch_size}, {"tokens", steps * batch_size * length}},
          .text = fmt::format("model:   {} ({}){}\ndata:    {}\nsteps:   {} of {} of {}\n",
                              spec.model.empty() ? "a new GPT" : spec.model, config.family,
                              spec.from_scratch ? ", from scratch" : "", corpus.summary, steps,
                              counted(batch_size, "sample"), counted(length, "token"))};
}

}  // namespace

Plan plan_pretraining(PretrainSpec spec, const Host& host) {
  spec.run.check();
  Start start = find_start(spec.run, spec.load);
  const int64_t steps = spec.train_iters.value_or(0);
  const int64_t batch_size = resolve_batch_size(spec, start, host.groups.data.size());
  spec.run.compute.place_on(host.launch);
  auto backend = spec.run.compute.start(Work::kPretraining);

  PretrainingModel model = load_for_pretraining(spec, host.groups);
  const int64_t vocabulary = model.trained.decoder.config.vocabulary;
  const int64_t length = *spec.seq_length;
  const data::Corpus corpus = open_spec_corpus(spec, steps, vocabulary);

  Json identity = identify_run(kPretrainCommand, spec.recorded_options(),
                               {{"model", model.fingerprint}, {"corpus", corpus.fingerprint}}, steps);
  if (start.checkpoint) check_same_run(identity, *start.checkpoint, spec.run.wording);
  const train::MegatronSchedule schedule = choose_schedule(spec, steps, start);
  identity["schedule"] = schedule;
  identity["order"] = identify_order({corpus.training, spec}, steps * batch_size, start);

  train::TrainerSettings trainer = trainer_settings_of(spec.run);
  trainer.counts_zeros = spec.log_num_zeros_in_grad;
  trainer.documents = model.documents;
  trainer.rows_end_in_target = true;
  const Report description = describe_pretraining(spec, model.trained.decoder.config, corpus, steps);
  Plan plan{.spec = spec.run,
            .start = std::move(start),
            .backend = std::move(backend),
            .model = std::move(model.trained),
            .rows = corpus_row_source(corpus, spec),
            .trainer = trainer,
            .loop = loop_settings_of(spec, steps, schedule),
            .identity = std::move(identity),
            .files = {.tokenizer_and_config = std::move(model.tokenizer_and_config),
                      .base_vocabulary = vocabulary,
                      .vocabulary = vocabulary,
                      .run_yaml = to_yaml(spec.recorded_options(), spec.run.recorded_instead),
                      .model_card = pretraining_card(corpus)},
            .description = description};

  // To overlap its all-reduces, Domino computes a micro-batch as two halves.
  const int64_t micro_batch = spec.micro_batch_size.value_or(1);
  const int64_t rows_at_once = trainer.overlap.batches ? kernels::ceil_div(micro_batch, 2) : micro_batch;
  plan_memory(plan, host,
              {.workload = {.pretraining = true, .longest_row = length, .step_tokens = batch_size * length},
               .micro_batch_tokens = rows_at_once * length,
               .budget_bytes = spec.run.memory_budget()});
  return plan;
}

}  // namespace graft::workflows
