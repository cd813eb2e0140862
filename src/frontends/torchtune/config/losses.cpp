#include "frontends/torchtune/config/losses.h"

namespace graft::torchtune {
namespace {

void read_cross_entropy(Section loss) {
  loss.choice(kComponent, {"torchtune.modules.loss.CEWithChunkedOutputLoss",
                           "torchtune.modules.loss.LinearCrossEntropyLoss", "torch.nn.CrossEntropyLoss"});
  loss.only("ignore_index", -100);
  loss.accept({"num_output_chunks"});
  loss.refuse_unread();
}

double share_named(Section& section, const std::string& key) {
  const double share = section.number(key, 0.5);
  if (share > 1) section.checked(key, false, "from 0 to 1");
  return share;
}

train::PairSettings read_dpo_loss(Section loss) {
  const std::string component = loss.choice(kComponent, {"torchtune.rlhf.loss.DPOLoss", "torchtune.rlhf.loss.RSOLoss"});
  train::PairSettings settings{.terms = {{train::PairSettings::Loss::kHinge}}};
  if (component.ends_with("RSOLoss")) {
    settings.beta = loss.number("gamma", 0.1);
  } else {
    settings = {.beta = loss.number("beta", 0.1), .label_smoothing = loss.number("label_smoothing", 0, 0.5)};
  }
  loss.refuse_unread();
  return settings;
}

train::DistillationSettings read_distillation_loss(Section& root) {
  Section loss = root.section("kd_loss");
  const std::string component = loss.choice(
      kComponent,
      {"torchtune.modules.loss.ForwardKLWithChunkedOutputLoss", "torchtune.modules.loss.ForwardKLLoss",
       "torchtune.modules.loss.ReverseKLWithChunkedOutputLoss", "torchtune.modules.loss.ReverseKLLoss",
       "torchtune.modules.loss.SymmetricKLWithChunkedOutputLoss", "torchtune.modules.loss.SymmetricKLLoss"});
  train::DistillationSettings settings{.ratio = share_named(root, "kd_ratio"), .follows_torchtune = true};
  if (component.find("Reverse") != std::string::npos) settings.beta = 1;
  if (component.find("Symmetric") != std::string::npos) settings.beta = 1 - share_named(loss, "sym_kd_ratio");
  loss.only("ignore_index", -100);
  loss.accept({"num_output_chunks"});
  loss.refuse_unread();
  return settings;
}

// The model's shape and its files come from the folder.
fs::path read_folder(Section checkpointer) {
  checkpointer.choice(kComponent, {"torchtune.training.FullModelHFCheckpointer"});
  checkpointer.only("adapter_checkpoint");
  checkpointer.accept({"checkpoint_files", "recipe_checkpoint", "output_dir", "model_type", "safe_serialization"});
  fs::path folder = checkpointer.text("checkpoint_dir");
  checkpointer.refuse_unread();
  return folder;
}

}  // namespace

void read_losses(Section& root, Recipe& recipe) {
  if (recipe.kind.learning == Learning::kDpo) {
    recipe.objective = read_dpo_loss(root.section("loss"));
    if (recipe.kind.full) recipe.consulted_dir = read_folder(root.section("ref_checkpointer"));
    return;
  }
  read_cross_entropy(root.section("loss"));
  if (recipe.kind.learning == Learning::kSupervised) return;
  recipe.objective = read_distillation_loss(root);
  recipe.consulted_dir = read_folder(root.section("teacher_checkpointer"));
  Section teacher = root.section("teacher_model");
  teacher.text(kComponent);
  teacher.refuse_unread();
}

}  // namespace graft::torchtune
