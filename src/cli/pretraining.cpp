#include "cli/pretraining.h"

#include <fmt/ranges.h>

#include "base/checksum.h"
#include "base/log.h"
#include "base/random.h"
#include "cli/iteration_log.h"
#include "data/dataset.h"
#include "hub/hub.h"
#include "model/initialization.h"
#include "model/loading.h"

namespace graft::cli {
namespace {

constexpr std::string_view kPretrainCommand = "pretrain";

}  // namespace

Pretraining::Pretraining(PretrainOptions& given, const parallel::Launch& launch, parallel::Groups groups)
    : Run(given, launch, groups, given.load), options_(given) {
  const int64_t micro_batch = options_.micro_batch_size.value_or(1);
  if (checkpoint) {
    const Json& earlier = earlier_settings(kPretrainCommand, *checkpoint);
    if (!options_.global_batch_size) options_.global_batch_size = earlier.at("global-batch-size");
  }
  options_.global_batch_size = batch_size_ = options_.global_batch_size.value_or(micro_batch * groups.data.size());
  if (batch_size_ % (micro_batch * groups.data.size()) != 0) {
    throw InputError("--global-batch-size {} must be a multiple of --micro-batch-size {} times {} data-parallel ranks",
                     batch_size_, micro_batch, groups.data.size());
  }
  backend = options_.compute.start(Work::kTrainedWeights);
  loop_settings = {.steps = options_.train_iters.value_or(0),
                   .clip = options_.clip_grad,
                   .eval_every = options_.eval_interval,
                   .save_every = options_.save_every.value_or(0)};
  if (options_.compute.precision == "fp16") loop_settings.scaler = options_.scaler;
  if (options_.loss_scale) loop_settings.scaler = {.scale = *options_.loss_scale, .window = 0};
  trainer_settings.rows_end_in_target = true;
  trainer_settings.counts_zeros = options_.log_num_zeros_in_grad;

  const std::string model_fingerprint = load_model();
  options_.check_vocabulary(decoder.config.vocabulary);
  read_companions(text_.folder, text_.stops);
  find_documents();
  text_.format.reset();
  open_corpus();
  run_state = describe_run(kPretrainCommand, options_.of_run(),
                           {{"model", model_fingerprint}, {"corpus", corpus_.fingerprint}}, loop_settings.steps);

  if (checkpoint) check_same_run(run_state, *checkpoint);
  choose_schedule();
  note_order();
  // Domino halves the micro-batch.
  const int64_t rows = trainer_settings.overlap.batches ? kernels::ceil_div(micro_batch, 2) : micro_batch;
  plan_memory({.pretraining = true, .longest_row = length_, .step_tokens = batch_size_ * length_}, rows * length_);

  companions.run_yaml = to_yaml(options_.of_run(), options_.recorded_instead);
  companions.model_card = fmt::format(
      "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags: [graft]\n---\n\n"
      "Pretrained with Graft on {}.\n\n`run.yaml` has every setting. To try it, run this in its folder:\n\n"
      "    graft generate --model . --raw --prompt Once\n",
      corpus_.summary);
}

// Empty if the model's own is to be used.
fs::path Pretraining::find_tokenizer() {
  if (!options_.tokenizer.empty()) {
    const hub::ModelFolder found = hub::resolve_model(options_.tokenizer, hub::ModelFiles::kWithoutWeights);
    options_.tokenizer = found.pinned();
    return found.path;
  }
  if (options_.vocab_file.empty()) return {};
  for (auto [file, name] : {std::pair{&options_.vocab_file, "vocab.json"}, {&options_.merge_file, "merges.txt"}}) {
    write_file(new_model_.path() / name, read_file(*file));
    *file = fs::absolute(*file);
  }
  write_json(new_model_.path() / "tokenizer_config.json", {{"tokenizer_class", "GPT2Tokenizer"}});  // Names its EOS.
  return new_model_.path();
}

std::optional<int64_t> Pretraining::end_of_document() const {
  if (options_.eod_id || !text_.format) return options_.eod_id;
  return text_.format->tokenizer.eos_id();
}

// Megatron's GPT is GPT-2.
void Pretraining::write_gpt_config() {
  const PretrainOptions::Shape& shape = options_.shape;
  const int64_t tokens = text_.format ? text_.format->tokenizer.size() : 0;
  if (!shape.vocabulary && tokens == 0) throw InputError("a new GPT needs --tokenizer, --vocab-file or --vocab-size");
  if (shape.vocabulary.value_or(tokens) < tokens)
    throw InputError("--vocab-size {}: the tokenizer has {} tokens", shape.vocabulary.value_or(0), tokens);
  const Json end = end_of_document() ? Json(*end_of_document()) : Json();
  write_json(new_model_.path() / "config.json",
             {{"model_type", "gpt2"},
              {"architectures", {"GPT2LMHeadModel"}},
              {"vocab_size", shape.vocabulary.value_or(tokens)},
              {"n_layer", shape.layers.value_or(0)},
              {"n_embd", shape.hidden.value_or(0)},
              {"n_head", shape.heads.value_or(0)},
              {"n_inner", shape.ffn_hidden.value_or(4 * shape.hidden.value_or(0))},
              {"n_positions", shape.positions.value_or(options_.seq_length.value_or(0))},
              {"activation_function", "gelu_new"},
              {"layer_norm_epsilon", shape.norm_epsilon.value_or(1e-5)},
              {"tie_word_embeddings", !shape.untied.value_or(false)},
              {"embd_pdrop", options_.hidden_dropout.value_or(0.1)},
              {"resid_pdrop", options_.hidden_dropout.value_or(0.1)},
              {"attn_pdrop", options_.attention_dropout.value_or(0.1)},
              {"bos_token_id", end},
              {"eos_token_id", end}});
}

// Returns its fingerprint.
std::string Pretraining::load_model() {
  fs::path folder = new_model_.path();
  if (!options_.model.empty()) {
    const hub::ModelFolder found = find_base_model(options_.model);
    if (model::read_config(found.path).prequantized && !options_.from_scratch)
      throw InputError("--model {}: is stored in NF4, which can't train; take the original model", options_.model);
    options_.model = found.pinned();
    folder = options_.from_scratch ? found.path : hub::resolve_model(options_.model).path;
  }
  text_ = load_model_text(folder, find_tokenizer(), {});
  if (options_.model.empty()) write_gpt_config();
  take_decoder(options_.from_scratch ? model::blank_decoder(folder) : model::load_decoder(folder), folder,
               /*trains_whole=*/true);

  const model::Config& config = decoder.config;
  options_.seq_length = length_ = options_.seq_length.value_or(config.max_positions);
  if (!config.rope && length_ > config.max_positions)
    throw InputError("--seq-length {}: the model has only {} positions", length_, config.max_positions);
  return fmt::format("{:016x}", options_.from_scratch ? checksum(read_json(folder / "config.json").dump())
                                                      : model::fingerprint(decoder, folder));
}

void Pretraining::find_documents() {
  if (!options_.eod_mask_loss && !options_.reset_position_ids && !options_.reset_attention_mask) return;
  options_.eod_id = end_of_document();
  if (const Json named = read_json(companions.model_folder / "config.json").value("eos_token_id", Json());
      !options_.eod_id && named.is_number_integer())
    options_.eod_id = named;
  if (!options_.eod_id || *options_.eod_id >= decoder.config.vocabulary)
    throw InputError("the end-of-document options need that token; give --eod-id, below {}", decoder.config.vocabulary);
  trainer_settings.documents = {*options_.eod_id, options_.reset_position_ids, options_.reset_attention_mask};
}

void Pretraining::open_corpus() {
  const int64_t steps = loop_settings.steps;
  const int64_t evaluated = options_.eval_iters * batch_size_;
  corpus_ = data::open_corpus({options_.data_path,
                               options_.split,
                               length_,
                               decoder.config.vocabulary,
                               options_.seed,
                               {steps * batch_size_, (steps / options_.eval_interval + 1) * evaluated, evaluated}});
  for (std::string& word : options_.data_path) {
    if (fs::exists(word + ".idx") || fs::is_regular_file(word)) word = fs::absolute(word).lexically_normal();
  }
}

void Pretraining::choose_schedule() {
  train::MegatronSchedule schedule = options_.schedule(loop_settings.steps, batch_size_);
  const Json earlier = checkpoint ? checkpoint->state.at("run") : Json();
  if (checkpoint && options_.use_checkpoint_scheduler) schedule = earlier.at("schedule");
  run_state["schedule"] = schedule;
  if (checkpoint) {
    std::vector<std::string> changes;
    for (const auto& [name, value] : run_state["schedule"].items()) {
      if (const Json& old_value = earlier.at("schedule").at(name); value != old_value)
        changes.push_back(fmt::format("{} was {} and is {}", name, old_value.dump(), value.dump()));
    }
    if (!changes.empty() && !options_.override_scheduler) {
      throw InputError(
          "{} has another schedule (its lengths are in samples): {}. Choose with --override-opt_param-scheduler or "
          "--use-checkpoint-opt_param-scheduler",
          checkpoint->folder.string(), fmt::join(changes, "; "));
    }
  }
  loop_settings.update = [schedule, adam = options_.adam, batch_size = batch_size_](int64_t, int64_t updates) mutable {
    const auto samples = static_cast<double>(updates * batch_size);
    adam.lr = schedule.lr(samples);
    adam.weight_decay = schedule.weight_decay(samples);
    return adam;
  };
}

// By the first samples: enough of them to reach every corpus of a blend.
void Pretraining::note_order() {
  constexpr int64_t kSamples = 1024;
  const auto order_of = [&](int64_t count) -> Json {
    uint64_t hash = 0;
    for (int64_t i = 0; i < std::min(count, corpus_.training.size()); ++i)
      hash = checksum(fmt::format("{:016x}", data::checksum_of(example(corpus_.training, i))), hash);
    return {{"samples", count}, {"checksum", fmt::format("{:016x}", hash)}};
  };
  run_state["order"] = order_of(std::min(kSamples, loop_settings.steps * batch_size_));
  if (!checkpoint) return;
  if (const Json& earlier = checkpoint->state.at("run").at("order"); earlier != order_of(earlier.at("samples")))
    log::warn("the new --train-iters spans another number of epochs, so as in Megatron the samples are in a new order");
}

data::Example Pretraining::example(const data::CorpusSamples& samples, int64_t index) const {
  data::Example sample;
  sample.labels = sample.ids = samples[index];
  sample.labels[0] = data::kIgnored;
  for (int64_t i = 0; options_.eod_mask_loss && i < length_; ++i) {
    if (sample.ids[i] == options_.eod_id) sample.labels[i + 1] = data::kIgnored;
  }
  return sample;
}

train::Examples Pretraining::examples(const data::CorpusSamples& samples, int64_t first, int64_t count) const {
  return {static_cast<size_t>(count),
          [this, samples, first](size_t i) { return example(samples, first + static_cast<int64_t>(i)); }};
}

Outcome Pretraining::describe() const {
  const int64_t steps = loop_settings.steps;
  return {
      .json = {{"samples", steps * batch_size_}, {"tokens", steps * batch_size_ * length_}},
      .text = fmt::format("model:   {} ({}){}\ndata:    {}\nsteps:   {} of {} samples of {} tokens\n",
                          options_.model.empty() ? "a new GPT" : options_.model, decoder.config.family,
                          options_.from_scratch ? ", from scratch" : "", corpus_.summary, steps, batch_size_, length_)};
}

void Pretraining::set_hooks(train::LoopHooks& hooks) {
  hooks.rows = [this](int64_t step) {
    const uint64_t step_key = derive(derive(options_.seed, "dropout"), step);
    return train::StepRows(examples(corpus_.training, (step - 1) * batch_size_, batch_size_),
                           [step_key](size_t i) { return derive(step_key, i); });
  };
  hooks.name_rows = [this](int64_t step) {
    return fmt::format("samples {} to {}", (step - 1) * batch_size_, step * batch_size_ - 1);
  };
  if (corpus_.validation.size() > 0) {
    hooks.validation = [this,
                        count = options_.eval_iters * batch_size_](int64_t step) {  // Each takes the next samples.
      return examples(corpus_.validation, (step - 1) / options_.eval_interval * count, count);
    };
  }
  hooks.record = [this, write = hooks.record,
                  log = IterationLog(options_.log_interval, loop_settings.steps, batch_size_)](Json line) mutable {
    if (line.contains("loss")) {
      line["tokens"] = batch_size_ * length_;  // A sample's last token is only a target.
      line["consumed_samples"] = line["step"].get<int64_t>() * batch_size_;
      log.add(line);
    }
    write(std::move(line));
  };
}

void Pretraining::before_steps() {
  if (options_.from_scratch)
    model::initialize(decoder, groups.tensor, options_.init_method_std, derive(options_.seed, "weights"));
}

void Pretraining::after_steps(const train::Trainer& trainer, const train::LoopHooks& hooks, Outcome& outcome) {
  if (corpus_.test.size() == 0) return;
  const train::Evaluation test =
      trainer.evaluate(examples(corpus_.test, 0, options_.eval_iters * batch_size_), hooks.signal);
  if (test.signal != 0) {
    outcome.status = 128 + test.signal;
    return;
  }
  const double loss = test.loss;
  hooks.record({{"step", loop_settings.steps}, {"test_loss", loss}});
  outcome.json["test_loss"] = loss;
  outcome.text += fmt::format(", test loss {:.4f}", loss);
}

}  // namespace graft::cli
