#include "cli/train_options.h"

#include "cli/adapter_base.h"
#include "cli/train_export.h"
#include "train/learning_rate.h"

namespace graft::cli {
namespace {

// When no length is given, the data is repeated until the run reaches the first of these. The default rate needs about
// a hundred steps to teach a task. The other two limits are against learning a few rows, or long texts, by heart.
constexpr int64_t kEnoughSteps = 100;
constexpr int64_t kEnoughTrainedTokens = 100'000;
constexpr int64_t kMostChosenEpochs = 20;

}  // namespace

Options TrainOptions::of_run() {
  // clang-format off
  Options options = {
      {.name = "model", .target = &model, .help = "A folder, [hf://]owner/name[@revision] or s3://bucket/folder",
       .placeholder = "MODEL", .required = true, .affects_result = false}};
  input.declare(options);
  input.declare_weights(options);
  text.declare_template(options);
  text.declare_tokens(options);
  options.insert(options.end(), {
      {.name = "embedding-multiple", .target = &embedding_multiple,
       .help = "Grow the vocabulary to a multiple of this", .placeholder = "N", .least = 1, .below = 1 << 16},
      {.name = "method", .target = &method,
       .help = "The q methods keep the blocks' weights in NF4 (default: lora, or --init-adapter's)",
       .choices = {"lora", "qlora", "dora", "qdora", "full"}}});
  adapter.declare(options);
  options.push_back(allow_different_base_option(allow_different_base));
  options.insert(options.end(), {
      {.name = "batch-size", .target = &batch_size, .help = "Rows in one optimiser step", .placeholder = "N", .least = 1},
      {.name = "epochs", .target = &epochs, 
       .help = "Passes over the data (default: 1, or for small data enough for 100 steps)", .placeholder = "N", .least = 1,
       .below = 1e9, .affects_result = false},
      {.name = "max-steps", .target = &max_steps, .help = "The number of steps, in place of --epochs",
       .placeholder = "N", .least = 1, .affects_result = false},
      {.name = "seed", .target = &seed, .help = "For the adapter's start, the order of the rows and dropout",
       .placeholder = "N", .below = 1e19},
      {.name = "no-shuffle", .target = &no_shuffle, .help = "Take the rows in their order"},
      {.name = "lr", .target = &lr, .help = "AdamW's peak learning rate", .placeholder = "X"},
      {.name = "schedule", .target = &schedule, .help = "What the rate does after the warm-up",
       .choices = {"cosine", "linear", "constant", "inverse-sqrt", "wsd"}},
      {.name = "warmup-steps", .target = &warmup_steps, .help = "Default: 3% of the steps", .placeholder = "N"},
      {.name = "decay-steps", .target = &decay_steps, .help = "The length of wsd's decay (default: 10% of the steps)",
       .placeholder = "N"},
      {.name = "weight-decay", .target = &weight_decay, .help = "Biases and norm gains take none", .placeholder = "X"},

      {.name = "eval-data", .target = &eval_data, .help = "Validation data", .placeholder = "PATH",
       .affects_result = false},
      {.name = "eval-split", .target = &eval_split, .help = "Hold out this share of --data for validation",
       .placeholder = "F", .below = 1},
      {.name = "eval-every", .target = &eval_every, .help = "Steps between validations (default: an epoch)",
       .placeholder = "N", .least = 1, .affects_result = patience.has_value()},
      {.name = "patience", .target = &patience,
       .help = "Stop after this many validations without a new best, and keep the best", .placeholder = "N", .least = 1},

      {.name = "export", .target = &export_target, .help = "Check first that this can take the run, and export to it last",
       .choices = train_export_targets(), .affects_result = false},

      {.name = "micro-batch-tokens", .target = &micro_batch_tokens,
       .help = "Tokens computed at once, in place of the plan's choice", .placeholder = "N", .least = 1, .below = 1e9,
       .affects_result = false}});
  // clang-format on
  declare_of_run(options);
  return options;
}

Options TrainOptions::all() {
  Options options = of_run();
  declare_of_start(options);
  return options;
}

std::vector<Precedence> TrainOptions::precedences() {
  std::vector<Precedence> all = RunOptions::precedences();
  all.insert(all.end(), {{"epochs", {"max-steps"}},
                         {"max-steps", {"epochs"}},
                         {"eval-data", {"eval-split"}},
                         {"eval-split", {"eval-data"}}});
  for (const std::string schedule : {"cosine", "linear", "constant", "inverse-sqrt"})
    all.push_back({"schedule=" + schedule, {"decay-steps"}});

  Precedence full_tuning{"method=full", {"precision=int16", "precision=int16-int8"}};
  AdapterOptions unused;
  Options of_adapter;
  unused.declare(of_adapter);
  for (const Option& option : of_adapter) {
    // A starting adapter is part of the model, so dropping it would silently train another one.
    if (option.name != "init-adapter") full_tuning.over_keys.push_back(option.name);
  }
  all.push_back(std::move(full_tuning));
  return all;
}

void TrainOptions::check() {
  Options of_adapter;
  adapter.declare(of_adapter);
  for (const Option& option : of_adapter) {
    if (full() && !option.value().is_null())
      throw InputError("--method full trains no adapter; leave out --{}", option.name);
  }
  const bool splits = eval_split.value_or(0) > 0;
  if (splits && !eval_data.empty()) throw InputError("--eval-data and --eval-split are alternatives; give one");
  if ((eval_every || patience) && !splits && eval_data.empty()) {
    throw InputError("--{} needs validation data; give --eval-data or --eval-split",
                     patience ? "patience" : "eval-every");
  }
  if (decay_steps && schedule != "wsd") throw InputError("--decay-steps is for --schedule wsd");
}

void TrainOptions::inherit(const Json& settings) {
  if (full() != (settings.at("method") == "full")) return;
  if (const Json& length = settings.at("max-length"); !input.max_length && !length.is_null()) input.max_length = length;
  if (compute.precision == "auto") compute.precision = settings.at("precision");
  inherited_warmup_steps = settings.at("warmup-steps").get<int64_t>();
  if (const Json& earlier = settings.at("decay-steps"); !earlier.is_null())
    inherited_decay_steps = earlier.get<int64_t>();
}

std::string TrainOptions::choose_length(int64_t steps_per_epoch, int64_t trained_tokens,
                                        std::optional<int64_t> earlier_steps) {
  if (epochs || max_steps) return "";
  if (earlier_steps) {
    if (*earlier_steps % steps_per_epoch == 0) {
      epochs = *earlier_steps / steps_per_epoch;
    } else {
      max_steps = earlier_steps;
    }
    return "the length that the run already had";
  }
  epochs = std::min({kernels::ceil_div(kEnoughSteps, steps_per_epoch),
                     kernels::ceil_div(kEnoughTrainedTokens, std::max<int64_t>(trained_tokens, 1)), kMostChosenEpochs});
  if (*epochs == 1) return "1 epoch";
  return fmt::format("{} epochs, chosen because the data is small; --epochs sets another number", *epochs);
}

train::LoopSettings TrainOptions::resolve_loop(int64_t steps_per_epoch) {
  using Shape = train::LearningRate::Shape;
  const std::map<std::string, Shape> shapes = {{"cosine", Shape::kCosine},
                                               {"linear", Shape::kLinear},
                                               {"constant", Shape::kConstant},
                                               {"inverse-sqrt", Shape::kInverseSqrt},
                                               {"wsd", Shape::kWarmupStableDecay}};
  const int64_t steps = max_steps.value_or(epochs.value_or(1) * steps_per_epoch);
  // run.yaml leaves out a count that follows from the length, so that it follows from a new length too.
  const auto settle_count = [&](const char* name, std::optional<int64_t>& count, std::optional<int64_t> inherited,
                                int64_t usual) {
    if (count) return;
    count = inherited.value_or(usual);
    if (count == usual) recorded_instead[name] = nullptr;
  };
  // The warm-up starts from 0, so a run of one step would learn nothing with it.
  settle_count("warmup-steps", warmup_steps, inherited_warmup_steps,
               std::min(kernels::ceil_div(3 * steps, 100), steps - 1));
  if (schedule == "wsd") {
    settle_count("decay-steps", decay_steps, inherited_decay_steps,
                 std::min(kernels::ceil_div(steps, 10), std::max<int64_t>(steps - *warmup_steps, 0)));
  }
  if (decay_steps && *warmup_steps + *decay_steps > steps) {
    throw InputError("--warmup-steps {} and --decay-steps {} don't fit in the run's {} steps", *warmup_steps,
                     *decay_steps, steps);
  }
  const train::LearningRate rate{shapes.at(schedule), lr, steps, *warmup_steps, decay_steps.value_or(0)};
  return {.steps = steps,
          .update = [rate, decay = weight_decay](int64_t done,
                                                 int64_t) { return kernels::AdamWStep{rate.after(done), decay}; },
          .scaler = compute.precision == "fp16" ? std::optional(train::LossScaler()) : std::nullopt,
          .clip = clip_grad,
          .eval_every = eval_every.value_or(steps_per_epoch),
          .patience = patience.value_or(0),
          .save_every = save_every.value_or(0)};
}

}  // namespace graft::cli
