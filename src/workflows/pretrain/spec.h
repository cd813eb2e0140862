#pragma once

#include "kernels/types.h"
#include "train/optim/loss_scaler.h"
#include "train/optim/megatron_schedule.h"
#include "workflows/run/spec.h"

namespace graft::workflows {

// A pretraining run. Its options have Megatron's names and defaults.
struct PretrainSpec {
  // The shape of a new GPT, which takes the place of a model's folder.
  struct Shape {
    std::optional<int64_t> layers, hidden, ffn_hidden, heads, positions, vocabulary;
    std::optional<double> norm_epsilon;
    std::optional<bool> untied;

    void declare(Options& options);
  };

  RunSpec run;
  std::string model, tokenizer, vocab_file, merge_file;
  bool from_scratch = false;
  Shape shape;
  double init_method_std = 0.02;

  std::vector<std::string> data_path;
  std::string split = "969,30,1";
  std::optional<int64_t> seq_length, micro_batch_size, global_batch_size, train_iters, eod_id;
  bool eod_mask_loss = false;
  bool reset_position_ids = false;
  bool reset_attention_mask = false;
  int64_t seed = 1234;

  std::optional<double> lr, lr_warmup_fraction, start_weight_decay, end_weight_decay;
  double min_lr = 0;
  double lr_warmup_init = 0;
  int64_t lr_warmup_iters = 0;
  std::optional<int64_t> lr_decay_iters, lr_wsd_decay_iters;
  std::string lr_decay_style = "linear";
  std::string lr_wsd_decay_style = "exponential";
  double weight_decay = 0.01;
  std::string weight_decay_incr_style = "constant";
  kernels::AdamWStep adam;

  bool fp16 = false;
  bool bf16 = false;
  std::optional<double> loss_scale;
  train::LossScaler scaler{.scale = 0x1p32};

  int64_t eval_interval = 1000;
  int64_t eval_iters = 100;
  int64_t log_interval = 100;
  bool log_num_zeros_in_grad = false;

  // These options apply to one invocation only, so run.yaml doesn't record them.
  std::string load;  // Another run's folder, to continue from if the output folder has no checkpoint.
  bool override_scheduler = false;
  bool use_checkpoint_scheduler = false;
  std::optional<int64_t> vocabulary_multiple;  // Only checked: the run is refused if Megatron would pad the vocabulary.

  Options recorded_options();  // Returns the options that run.yaml records.
  // Throws an InputError if Megatron would pad a vocabulary of this size.
  void check_vocabulary(int64_t size) const;
  // Throws an InputError if the options for the learning rate or the weight decay contradict each other.
  train::MegatronSchedule schedule(int64_t steps, int64_t batch_size) const;

 private:
  void declare_schedule(Options& options);
};

}  // namespace graft::workflows
