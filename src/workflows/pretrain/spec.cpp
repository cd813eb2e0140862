#include "workflows/pretrain/spec.h"

#include "base/error.h"
#include "base/spelling.h"

namespace graft::workflows {

// clang-format off
void PretrainSpec::Shape::declare(Options& options) {
  options.insert(options.end(), {
      {.name = "num-layers", .target = &layers, .help = "The layers of a new GPT, in place of " + spell("model"),
       .placeholder = "N", .least = 1},
      {.name = "hidden-size", .target = &hidden, .help = "A new GPT's width", .placeholder = "N", .least = 1},
      {.name = "num-attention-heads", .target = &heads, .help = "A new GPT's attention heads", .placeholder = "N",
       .least = 1},
      {.name = "ffn-hidden-size", .target = &ffn_hidden, .help = "A new GPT's MLP width (default: 4 times its width)",
       .placeholder = "N", .least = 1},
      {.name = "max-position-embeddings", .target = &positions,
       .help = fmt::format("A new GPT's positions (default: {})", spell("seq-length")), .placeholder = "N", .least = 1},
      {.name = "vocab-size", .target = &vocabulary, .help = "A new GPT's vocabulary (default: the tokenizer's)",
       .placeholder = "N", .least = 2},
      {.name = "layernorm-epsilon", .target = &norm_epsilon, .help = "A new GPT's LayerNorm epsilon (default: 1e-5)",
       .placeholder = "X", .aliases = {"norm-epsilon"}},
      {.name = "untie-embeddings-and-output-weights", .target = &untied,
       .help = "Give a new GPT's head a matrix of its own"}});
}

// A resumed run compares the schedule that results from these options, so none of them is compared by itself.
void PretrainSpec::declare_schedule(Options& options) {
  Options schedule = {
      {.name = "train-iters", .target = &train_iters, .help = "The number of steps", .placeholder = "N", .least = 1,
       .below = 1e9, .required = true},
      {.name = "lr", .target = &lr, .help = "The peak learning rate", .placeholder = "X", .required = true},
      {.name = "min-lr", .target = &min_lr, .help = "The learning rate after the decay", .placeholder = "X"},
      {.name = "lr-warmup-init", .target = &lr_warmup_init, .help = "The learning rate at the start of the warm-up",
       .placeholder = "X"},
      {.name = "lr-warmup-iters", .target = &lr_warmup_iters, .help = "The warm-up's steps", .placeholder = "N"},
      {.name = "lr-warmup-fraction", .target = &lr_warmup_fraction,
       .help = "The warm-up as a fraction of " + spell("lr-decay-iters"), .placeholder = "F", .below = 1},
      {.name = "lr-decay-iters", .target = &lr_decay_iters,
       .help = fmt::format("The step at which the decay ends (default: {})", spell("train-iters")), .placeholder = "N",
       .least = 1},
      {.name = "lr-decay-style", .target = &lr_decay_style, .help = "What the rate does after the warm-up",
       .choices = {"constant", "linear", "cosine", "inverse-square-root", "WSD"}},
      {.name = "lr-wsd-decay-iters", .target = &lr_wsd_decay_iters, .help = "The steps of WSD's decay",
       .placeholder = "N", .least = 1},
      {.name = "lr-wsd-decay-style", .target = &lr_wsd_decay_style, .help = "The shape of WSD's decay",
       .choices = {"exponential", "linear", "cosine", "minus_sqrt"}},
      {.name = "weight-decay", .target = &weight_decay, .help = "AdamW's weight decay; biases and norm gains get none",
       .placeholder = "X"},
      {.name = "weight-decay-incr-style", .target = &weight_decay_incr_style,
       .help = "How the weight decay changes during the run", .choices = {"constant", "linear", "cosine"}},
      {.name = "start-weight-decay", .target = &start_weight_decay, .help = "The weight decay at the first step",
       .placeholder = "X"},
      {.name = "end-weight-decay", .target = &end_weight_decay, .help = "The weight decay at the last step",
       .placeholder = "X"}};
  for (Option& option : schedule) option.affects_result = false;
  options.insert(options.end(), schedule.begin(), schedule.end());
}

Options PretrainSpec::recorded_options() {
  Options options = {
      {.name = "model", .target = &model,
       .help = "A folder, FILE.gguf, [hf://]owner/name[@revision] or s3://bucket/folder, to continue from",
       .placeholder = "MODEL", .affects_result = false},
      {.name = "from-scratch", .target = &from_scratch, .help = "Use only the model's config and tokenizer"}};
  shape.declare(options);
  options.insert(options.end(), {
      {.name = "init-method-std", .target = &init_method_std, .help = "The standard deviation of new weights",
       .placeholder = "X"},
      {.name = "tokenizer", .target = &tokenizer,
       .help = fmt::format("The model whose tokenizer the result gets (default: {})", spell("model")),
       .placeholder = "MODEL", .affects_result = false, .aliases = {"tokenizer-model"}},
      {.name = "vocab-file", .target = &vocab_file, .help = "A vocab.json like GPT-2's, in place of a tokenizer",
       .placeholder = "FILE", .affects_result = false},
      {.name = "merge-file", .target = &merge_file, .help = "The merges.txt of that vocabulary", .placeholder = "FILE",
       .affects_result = false},

      {.name = "data-path", .target = &data_path, .help = "A corpus's prefix, or weights and prefixes in turn",
       .placeholder = "PREFIX", .required = true, .affects_result = false},
      {.name = "split", .target = &split, .help = "The proportions of the training, validation and test sets",
       .placeholder = "A,B,C"},
      {.name = "seq-length", .target = &seq_length, .help = "Tokens in a sample (default: the model's limit)",
       .placeholder = "N", .least = 1, .below = 1e9},
      {.name = "micro-batch-size", .target = &micro_batch_size, .help = "Samples that a rank computes at once",
       .placeholder = "N", .least = 1, .below = 1e6, .required = true, .affects_result = false},
      {.name = "global-batch-size", .target = &global_batch_size,
       .help = "Samples in a step (default: a micro-batch on each data-parallel rank)", .placeholder = "N", .least = 1,
       .below = 1e9},
      {.name = "eod-mask-loss", .target = &eod_mask_loss, .help = "Learn nothing from what follows a document's end"},
      {.name = "reset-position-ids", .target = &reset_position_ids, .help = "Count positions from 0 in each document"},
      {.name = "reset-attention-mask", .target = &reset_attention_mask, .help = "Attend only within a document"},
      {.name = "eod-id", .target = &eod_id, .help = "The token that ends a document (default: the tokenizer's EOS)",
       .placeholder = "N"},
      {.name = "seed", .target = &seed, .help = "Seeds new weights, the order of the samples and dropout",
       .placeholder = "N", .below = 0x1p32}});
  declare_schedule(options);
  options.insert(options.end(), {
      {.name = "adam-beta1", .target = &adam.beta1, .help = "AdamW's beta1", .placeholder = "X", .below = 1},
      {.name = "adam-beta2", .target = &adam.beta2, .help = "AdamW's beta2", .placeholder = "X", .below = 1},
      {.name = "adam-eps", .target = &adam.epsilon, .help = "AdamW's epsilon", .placeholder = "X", .least = 1e-30},
      {.name = "bf16", .target = &bf16, .help = "The same as " + spell("precision", "bf16"), .affects_result = false},
      {.name = "fp16", .target = &fp16, .help = "The same as " + spell("precision", "fp16"), .affects_result = false},
      {.name = "loss-scale", .target = &loss_scale, .help = "A constant loss scale, in place of fp16's dynamic one",
       .placeholder = "X", .least = 1e-30},
      {.name = "initial-loss-scale", .target = &scaler.scale, .help = "The first dynamic loss scale",
       .placeholder = "X", .least = 1e-30, .below = 1e30},
      {.name = "min-loss-scale", .target = &scaler.least, .help = "The lowest dynamic loss scale", .placeholder = "X",
       .least = 1e-30},
      {.name = "loss-scale-window", .target = &scaler.window,
       .help = "Steps without overflow that double the loss scale", .placeholder = "N", .least = 1},
      {.name = "hysteresis", .target = &scaler.hysteresis, .help = "Overflows that halve the loss scale",
       .placeholder = "N", .least = 1},

      {.name = "eval-interval", .target = &eval_interval, .help = "Steps between validations", .placeholder = "N",
       .least = 1, .affects_result = false},
      {.name = "eval-iters", .target = &eval_iters, .help = "Global batches in a validation, and in the test",
       .placeholder = "N", .below = 1e6, .affects_result = false},
      {.name = "log-interval", .target = &log_interval, .help = "Steps between log lines", .placeholder = "N",
       .least = 1, .affects_result = false},
      {.name = "log-num-zeros-in-grad", .target = &log_num_zeros_in_grad, .help = "Count the gradient's zeros",
       .affects_result = false}});
  // clang-format on
  run.declare_recorded(options);
  return options;
}

void PretrainSpec::check_vocabulary(int64_t size) const {
  if (!vocabulary_multiple) return;
  const int64_t padded = kernels::round_up(size, *vocabulary_multiple * run.tensor_parallel_size);
  if (padded == size) return;
  throw InputError(
      "{}: Megatron would pad the {} tokens to {}, which changes the loss, and Graft doesn't pad. Leave the flag out{}",
      spell("make-vocab-size-divisible-by", *vocabulary_multiple), size, padded,
      model.empty() ? fmt::format(", or give {} for Megatron's model", spell("vocab-size", padded)) : "");
}

train::MegatronSchedule PretrainSpec::schedule(int64_t steps, int64_t batch_size) const {
  const auto samples = [&](int64_t iterations) { return static_cast<double>(iterations * batch_size); };
  const double decay = samples(lr_decay_iters.value_or(steps));
  const train::MegatronSchedule schedule{
      .max_lr = lr.value_or(0),
      .min_lr = min_lr,
      .init_lr = lr_warmup_init,
      .lr_warmup_steps = lr_warmup_fraction ? *lr_warmup_fraction * decay : samples(lr_warmup_iters),
      .lr_decay_steps = decay,
      .wsd_decay_steps = samples(lr_wsd_decay_iters.value_or(0)),
      .lr_decay_style = lr_decay_style,
      .lr_wsd_decay_style = lr_wsd_decay_style,
      .start_wd = start_weight_decay.value_or(weight_decay),
      .end_wd = end_weight_decay.value_or(weight_decay),
      .wd_incr_steps = samples(steps),
      .wd_incr_style = weight_decay_incr_style};
  const auto require = [](bool holds, const std::string& message) {
    if (!holds) throw InputError("{}", message);
  };
  require(std::max(min_lr, lr_warmup_init) <= schedule.max_lr,
          fmt::format("{} and {} must not exceed {}", spell("min-lr"), spell("lr-warmup-init"), spell("lr")));
  require(schedule.lr_warmup_steps < decay, fmt::format("{} must be below {}, or {}", spell("lr-warmup-iters"),
                                                        spell("lr-decay-iters"), spell("train-iters")));
  require((lr_decay_style == "WSD") == lr_wsd_decay_iters.has_value(),
          fmt::format("{} and {} go together", spell("lr-decay-style", "WSD"), spell("lr-wsd-decay-iters")));
  require(weight_decay_incr_style == "constant" ? schedule.start_wd == schedule.end_wd
                                                : start_weight_decay && end_weight_decay,
          fmt::format("{} and {} go with {} or cosine", spell("start-weight-decay"), spell("end-weight-decay"),
                      spell("weight-decay-incr-style", "linear")));
  return schedule;
}

}  // namespace graft::workflows
