// `tune`'s messages name an option as the key that sets it in a torchtune config.
#include "base/spelling.h"

#include <algorithm>

namespace graft {
namespace {

struct ConfigKey {
  std::string_view option;
  std::string_view key;
};

constexpr ConfigKey kConfigKeys[] = {{"clip-grad", "clip_grad_norm"},
                                     {"device", "device"},
                                     {"epochs", "epochs"},
                                     {"eval-every", "run_val_every_n_steps"},
                                     {"lora-alpha", "model.lora_alpha"},
                                     {"lora-dropout", "model.lora_dropout"},
                                     {"lora-rank", "model.lora_rank"},
                                     {"lr", "optimizer.lr"},
                                     {"max-length", "tokenizer.max_seq_len"},
                                     {"model", "checkpointer.checkpoint_dir"},
                                     {"nproc", "--nproc_per_node"},
                                     {"output", "output_dir"},
                                     {"resume", "resume_from_checkpoint=True"},
                                     {"seed", "seed"},
                                     {"tensor-parallel-size", "tensor_parallel_dim"},
                                     {"warmup-steps", "lr_scheduler.num_warmup_steps"},
                                     {"weight-decay", "optimizer.weight_decay"}};

}  // namespace

// An option that no key sets keeps its flag, which is `graft train`'s.
std::string program_spelling(std::string_view option, const std::optional<std::string>& value) {
  const auto* found = std::ranges::find(kConfigKeys, option, &ConfigKey::option);
  if (found == std::end(kConfigKeys)) return fmt::format("--{}{}", option, value ? " " + *value : "");
  return fmt::format("{}{}", found->key, value ? "=" + *value : "");
}

}  // namespace graft
