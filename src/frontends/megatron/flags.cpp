#include "frontends/megatron/flags.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/spelling.h"

namespace graft::megatron {
namespace {

using workflows::PretrainSpec;

void refuse_both(bool both, const std::string& first, const std::string& second) {
  if (both) throw InputError("{} and {} are alternatives; give one", first, second);
}

void resolve_precision(PretrainSpec& spec) {
  if (!spec.fp16 && !spec.bf16) return;
  const char* half = spec.fp16 ? "fp16" : "bf16";
  std::string& precision = spec.run.compute.precision;
  refuse_both(precision != "auto" && precision != half, spell(half), spell("precision"));
  precision = half;
}

// The model is either named, or is a new GPT whose shape the flags give.
void resolve_model(PretrainSpec& spec) {
  PretrainSpec::Shape& shape = spec.shape;
  Options shape_options;
  shape.declare(shape_options);
  for (const Option& option : shape_options)
    refuse_both(!spec.model.empty() && !option.value().is_null(), spell("model"), spell(option.name));
  if (spec.model.empty() && !(shape.layers && shape.hidden && shape.heads && (spec.seq_length || shape.positions))) {
    throw InputError("give {}; or {}, {}, {} and {} for a new GPT", spell("model"), spell("num-layers"),
                     spell("hidden-size"), spell("num-attention-heads"), spell("seq-length"));
  }
  if (shape.hidden.value_or(1) % shape.heads.value_or(1) != 0)
    throw InputError("{} must divide {}", spell("num-attention-heads"), spell("hidden-size"));
  spec.from_scratch |= spec.model.empty();
}

// Megatron resumes a run by loading from the folder that it saves to.
void resolve_resuming(PretrainSpec& spec) {
  if (spec.load.empty()) return;
  const auto canonical = [](const std::string& folder) { return fs::weakly_canonical(fs::absolute(folder) / ""); };
  if (!spec.run.output.empty() && canonical(spec.load) != canonical(spec.run.output)) return;
  spec.run.output = std::exchange(spec.load, {});
  spec.run.resume = true;
}

}  // namespace

// These flags of Megatron's don't change the result, or may only have the value that Graft always uses.
void Flags::declare_without_effect(Options& options) {
  const char* help = "Accepted, and has no effect";
  for (const char* name :
       {"data-parallel-random-init", "accumulate-allreduce-grads-in-fp32", "no-contiguous-buffers-in-local-ddp",
        "overlap-grad-reduce", "no-gradient-accumulation-fusion", "no-async-tensor-model-parallel-allreduce",
        "no-masked-softmax-fusion", "use-flash-attn"})
    options.push_back({.name = name, .target = &unused_switch_, .help = help});
  const std::pair<const char*, std::vector<std::string>> valued[] = {{"DDP-impl", {"local", "torch"}},
                                                                     {"dataloader-type", {"single"}},
                                                                     {"empty-unused-memory-level", {"0", "1", "2"}},
                                                                     {"pipeline-model-parallel-size", {"1"}},
                                                                     {"optimizer", {"adam"}},
                                                                     {"data-impl", {"mmap", "infer"}},
                                                                     {"distributed-backend", {"nccl", "gloo"}},
                                                                     {"num-workers", {}}};
  for (const auto& [name, choices] : valued)
    options.push_back({.name = name, .target = &unused_value_, .help = help, .placeholder = "X", .choices = choices});
}

Options Flags::options() {
  Options options = given_.recorded_options();
  for (const auto& [name, alias] : {std::pair{"output", "save"},
                                    {"save-every", "save-interval"},
                                    {"tensor-parallel-size", "tensor-model-parallel-size"}})
    std::ranges::find(options, name, &Option::name)->aliases = {alias};
  given_.run.declare_start(options);
  options.insert(options.end(), {{.name = "load",
                                  .target = &given_.load,
                                  .help = "Continue from this run's newest checkpoint",
                                  .placeholder = "DIR"},
                                 {.name = "override-opt_param-scheduler",
                                  .target = &given_.override_scheduler,
                                  .help = "On resuming, follow these options' schedule",
                                  .aliases = {"override-opt-param-scheduler"}},
                                 {.name = "use-checkpoint-opt_param-scheduler",
                                  .target = &given_.use_checkpoint_scheduler,
                                  .help = "On resuming, follow the checkpoint's schedule",
                                  .aliases = {"use-checkpoint-opt-param-scheduler"}},
                                 {.name = "tokenizer-type",
                                  .target = &tokenizer_type_,
                                  .help = "Checked against the tokenizer's options",
                                  .choices = {"GPT2BPETokenizer", "HuggingFaceTokenizer", "SentencePieceTokenizer",
                                              "GPTSentencePieceTokenizer", "Llama2Tokenizer", "Llama3Tokenizer",
                                              "TikTokenizer", "NullTokenizer"}},
                                 {.name = "make-vocab-size-divisible-by",
                                  .target = &given_.vocabulary_multiple,
                                  .help = "Checked against the vocabulary, which is never padded",
                                  .placeholder = "N",
                                  .least = 1,
                                  .below = 1 << 16}});
  declare_without_effect(options);
  return options;
}

std::vector<Precedence> Flags::precedences() {
  std::vector<Precedence> all = workflows::RunSpec::precedences();
  all.insert(all.end(), {{"lr-warmup-iters", {"lr-warmup-fraction"}},
                         {"lr-warmup-fraction", {"lr-warmup-iters"}},
                         {"fp16=true", {"bf16", "precision"}},
                         {"bf16=true", {"fp16", "precision"}},
                         {"fp16=false", {"precision=fp16"}},
                         {"bf16=false", {"precision=bf16"}},
                         {"precision", {"fp16", "bf16"}},
                         {"initial-loss-scale", {"loss-scale"}},
                         {"tokenizer", {"vocab-file", "merge-file"}},
                         {"vocab-file", {"tokenizer"}},
                         {"weight-decay", {"start-weight-decay", "end-weight-decay", "weight-decay-incr-style"}}});
  for (const std::string style : {"constant", "linear", "cosine", "inverse-square-root"})
    all.push_back({"lr-decay-style=" + style, {"lr-wsd-decay-iters"}});
  return all;
}

void Flags::check_tokenizer() const {
  const bool has_vocab_file = !given_.vocab_file.empty();
  refuse_both(!given_.tokenizer.empty() && has_vocab_file, spell("tokenizer"), spell("vocab-file"));
  if (has_vocab_file == given_.merge_file.empty())
    throw InputError("{} and {} go together", spell("vocab-file"), spell("merge-file"));
  if (has_vocab_file && !tokenizer_type_.empty() && tokenizer_type_ != "GPT2BPETokenizer") {
    throw InputError("{}: {} is read as GPT2BPETokenizer's; name any other with {}",
                     spell("tokenizer-type", tokenizer_type_), spell("vocab-file"), spell("tokenizer"));
  }
  if (tokenizer_type_ == "NullTokenizer" && !given_.tokenizer.empty())
    throw InputError("{} means that there is no tokenizer; leave out it or {}",
                     spell("tokenizer-type", "NullTokenizer"), spell("tokenizer"));
}

PretrainSpec Flags::spec() const {
  refuse_both(given_.fp16 && given_.bf16, spell("fp16"), spell("bf16"));
  refuse_both(given_.lr_warmup_fraction && given_.lr_warmup_iters > 0, spell("lr-warmup-fraction"),
              spell("lr-warmup-iters"));
  refuse_both(given_.override_scheduler && given_.use_checkpoint_scheduler, spell("override-opt_param-scheduler"),
              spell("use-checkpoint-opt_param-scheduler"));
  check_tokenizer();
  PretrainSpec spec = given_;
  resolve_precision(spec);
  resolve_model(spec);
  resolve_resuming(spec);
  return spec;
}

}  // namespace graft::megatron
