#include "model/weights/source.h"

#include "base/log.h"
#include "formats/bitsandbytes.h"
#include "formats/model_weights.h"
#include "model/families/families.h"

namespace graft::model {
namespace {

std::array<int64_t, 2> stored_shape(int64_t out, int64_t in, bool transposed) {
  return {transposed ? in : out, transposed ? out : in};
}

// transformers 5 holds a layer of all the experts as one tensor, [experts, out, in] with gate before up, and some
// checkpoints are saved so. This replaces each such stack by views of it, under the names of the experts' own modules.
void unstack_experts(formats::NamedTensors& tensors, const Config& config) {
  const int64_t experts = config.mixture.experts;
  const auto unstack = [&](const std::string& prefix, const char* stack, const std::vector<std::string>& modules) {
    const auto found = tensors.find(prefix + stack);
    if (found == tensors.end() || found->second.dim() != 3 || found->second.size(0) != experts) return;
    const Tensor whole = std::move(tensors.extract(found).mapped());
    for (int64_t expert = 0; expert < experts; ++expert) {
      const std::vector<Tensor> parts = whole[expert].tensor_split(std::ssize(modules));
      for (size_t i = 0; i < modules.size(); ++i)
        tensors[fmt::format("{}{}.{}.weight", prefix, expert, modules[i])] = parts[i];
    }
  };
  for (int64_t block = 0; experts > 0 && block < config.blocks; ++block) {
    const std::string prefix = fmt::format("{}.{}.{}.", config.names.blocks, block, config.mixture.experts_name);
    unstack(prefix, "gate_up_proj", config.mlp.in);
    unstack(prefix, "down_proj", {config.mlp.out});
  }
}

class FolderTensors final : public TensorSource {
 public:
  FolderTensors(const fs::path& folder, const Config& config) : place_(folder.string()) {
    const ModuleNames& names = config.names;
    for (auto& [found, tensor] : formats::read_model_weights(folder)) {
      const std::string name = names.stored_name(found);
      if (names.is_carried(name)) {
        carried_[name] = std::move(tensor);
        continue;
      }
      const bool has_prefix = name.starts_with(names.body) || name.starts_with(names.head);
      tensors_[has_prefix ? name : names.body + name] = std::move(tensor);
    }
    unstack_experts(tensors_, config);
  }

  bool has_weight(const std::string& module) const override { return tensors_.contains(module + ".weight"); }

  ops::Weight take_weight(const std::string& module, int64_t out, int64_t in, bool transposed) override {
    if (formats::is_4bit(tensors_, module)) return formats::take_4bit(tensors_, module, out, in, place_);
    return ops::Weight::of(
        formats::take_tensor(tensors_, module + ".weight", stored_shape(out, in, transposed), place_), transposed);
  }

  Tensor take_small(const std::string& name, at::IntArrayRef shape, float /*initial*/) override {
    const Tensor stored = formats::take_tensor(tensors_, name, shape, place_);
    formats::read_into_memory({stored});
    return stored.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  }

  formats::NamedTensors finish() override {
    // Older versions of transformers saved these constants.
    std::erase_if(tensors_, [](const auto& entry) {
      return entry.first.ends_with(".attn.bias") || entry.first.ends_with(".masked_bias") ||
             entry.first.ends_with(".inv_freq");
    });
    if (!tensors_.empty()) {
      log::warn("{}: config.json has no use for {} of the tensors, such as {}", place_, tensors_.size(),
                tensors_.begin()->first);
    }
    return std::move(carried_);
  }

 private:
  std::string place_;
  formats::NamedTensors tensors_, carried_;
};

class BlankTensors final : public TensorSource {
 public:
  bool has_weight(const std::string& /*module*/) const override { return false; }
  ops::Weight take_weight(const std::string& /*module*/, int64_t out, int64_t in, bool transposed) override {
    return ops::Weight::of(at::zeros({}, at::kFloat).expand(stored_shape(out, in, transposed)), transposed);
  }
  Tensor take_small(const std::string& /*name*/, at::IntArrayRef shape, float initial) override {
    return at::zeros(shape, at::kFloat) + initial;
  }
};

}  // namespace

ModelSource open_model(const fs::path& folder) {
  ModelSource source{read_config(folder)};
  source.tensors = std::make_unique<FolderTensors>(folder, source.config);
  return source;
}

ModelSource blank_model(Config config) {
  config.prequantized = false;
  return {std::move(config), std::make_unique<BlankTensors>()};
}

}  // namespace graft::model
