#include "workflows/fine_tune/spec.h"

#include "base/spelling.h"
#include "workflows/export/after_training.h"
#include "workflows/inputs/adapter_base.h"

namespace graft::workflows {

Options FineTuneSpec::recorded_options() {
  // clang-format off
  Options options = {
      {.name = "model", .target = &model, .help = "A folder, FILE.gguf, [hf://]owner/name[@revision] or s3://bucket/folder",
       .placeholder = "MODEL", .required = true, .affects_result = false}};
  data.declare(options);
  data.declare_weights(options);
  text.declare_template(options);
  text.declare_tokens(options);
  options.insert(options.end(), {
      {.name = "embedding-multiple", .target = &embedding_multiple,
       .help = "Grow the vocabulary to a multiple of this", .placeholder = "N", .least = 1, .below = 1 << 16},
      {.name = "method", .target = &method,
       .help = fmt::format("How to train; qlora and qdora keep the blocks' weights in NF4 (default: lora, or {}'s)",
                           spell("init-adapter")),
       .choices = {"lora", "qlora", "dora", "qdora", "full"}}});
  adapter.declare(options);
  options.push_back(allow_different_base_option(allow_different_base));
  objective.declare(options);
  options.insert(options.end(), {
      {.name = "batch-size", .target = &batch_size, .help = "Rows in one optimiser step: answers, pairs or prompts", .placeholder = "N", .least = 1},
      {.name = "epochs", .target = &epochs,
       .help = "Passes over the data (default: 1, or for small data enough for 100 steps)", .placeholder = "N", .least = 1,
       .below = 1e9, .affects_result = false},
      {.name = "max-steps", .target = &max_steps, .help = "The number of steps, in place of " + spell("epochs"),
       .placeholder = "N", .least = 1, .affects_result = false},
      {.name = "seed", .target = &seed, .help = "Seeds the adapter's first weights, the order of the rows and dropout",
       .placeholder = "N", .below = 1e19},
      {.name = "no-shuffle", .target = &no_shuffle, .help = "Take the rows in their order"},
      {.name = "lr", .target = &lr, 
       .help = "AdamW's peak learning rate (default: 0.0002 for sft; each objective has its own)", .placeholder = "X"},
      {.name = "schedule", .target = &schedule, .help = "What the rate does after the warm-up",
       .choices = {"cosine", "linear", "constant", "inverse-sqrt", "wsd"}},
      {.name = "warmup-steps", .target = &warmup_steps, .help = "The length of the warm-up (default: 3% of the steps)",
       .placeholder = "N"},
      {.name = "decay-steps", .target = &decay_steps, .help = "The length of wsd's decay (default: 10% of the steps)",
       .placeholder = "N"},
      {.name = "weight-decay", .target = &weight_decay, .help = "AdamW's weight decay; biases and norm gains get none",
       .placeholder = "X"},

      {.name = "eval-data", .target = &eval_data, .help = "Validation data", .placeholder = "PATH",
       .affects_result = false},
      {.name = "eval-split", .target = &eval_split,
       .help = fmt::format("Hold out this fraction of {} for validation", spell("data")),
       .placeholder = "F", .below = 1},
      {.name = "eval-every", .target = &eval_every, .help = "Steps between validations (default: an epoch)",
       .placeholder = "N", .least = 1, .affects_result = patience.has_value()},
      {.name = "patience", .target = &patience,
       .help = "Stop after this many validations without a new best, and keep the best", .placeholder = "N", .least = 1},

      {.name = "export", .target = &export_target,
       .help = "Export the result to this format; whether it can hold the result is checked before training",
       .choices = train_export_targets(), .affects_result = false},

      {.name = "micro-batch-tokens", .target = &micro_batch_tokens,
       .help = "Tokens computed at once, in place of the plan's choice", .placeholder = "N", .least = 1, .below = 1e9,
       .affects_result = false}});
  // clang-format on
  run.declare_recorded(options);
  return options;
}

Options FineTuneSpec::options() {
  Options all = recorded_options();
  run.declare_start(all);
  return all;
}

std::vector<Precedence> FineTuneSpec::precedences() {
  std::vector<Precedence> all = RunSpec::precedences();
  all.insert(all.end(), {{"epochs", {"max-steps"}},
                         {"max-steps", {"epochs"}},
                         {"eval-data", {"eval-split"}},
                         {"eval-split", {"eval-data"}}});
  for (const std::string schedule : {"cosine", "linear", "constant", "inverse-sqrt"})
    all.push_back({"schedule=" + schedule, {"decay-steps"}});

  std::ranges::move(ObjectiveSpec::precedences(), std::back_inserter(all));

  Precedence full_tuning{"method=full", {}};
  for (const PrecisionTraits& precision : kPrecisions) {
    if (precision.auto_may_choose && !precision.trains_weights)
      full_tuning.cancelled_keys.push_back(fmt::format("precision={}", precision.name));
  }
  AdapterSpec unused;
  Options adapter_options;
  unused.declare(adapter_options);
  for (const Option& option : adapter_options) {
    // A starting adapter is part of the model, so dropping it would silently train another one.
    if (option.name != "init-adapter") full_tuning.cancelled_keys.push_back(option.name);
  }
  all.push_back(std::move(full_tuning));
  return all;
}

void FineTuneSpec::check() const {
  AdapterSpec given = adapter;
  Options adapter_options;
  given.declare(adapter_options);
  for (const Option& option : adapter_options) {
    if (full() && !option.value().is_null())
      throw InputError("{} trains no adapter; leave out {}", spell("method", "full"), spell(option.name));
  }
  objective.check();
  if (objective.name == "kto" && batch_size < 2) {
    throw InputError("{} compares each row with another of its step, so it needs a {} of 2 or more",
                     spell("objective", "kto"), spell("batch-size"));
  }
  const bool splits = eval_split.value_or(0) > 0;
  if (splits && !eval_data.empty())
    throw InputError("{} and {} are alternatives; give one", spell("eval-data"), spell("eval-split"));
  if ((eval_every || patience) && !splits && eval_data.empty() && !recipe) {
    throw InputError("{} needs validation data; give {} or {}", patience ? spell("patience") : spell("eval-every"),
                     spell("eval-data"), spell("eval-split"));
  }
  if (decay_steps && schedule != "wsd")
    throw InputError("{} is for {}", spell("decay-steps"), spell("schedule", "wsd"));
}

}  // namespace graft::workflows
