#include "model/weights/source.h"

#include "base/log.h"
#include "formats/bitsandbytes.h"
#include "formats/model_weights.h"
#include "formats/scaled_weights.h"
#include "model/families/families.h"
#include "model/weights/expert_stacks.h"

namespace graft::model {
namespace {

std::array<int64_t, 2> stored_shape(int64_t out, int64_t in, bool transposed) {
  return {transposed ? in : out, transposed ? out : in};
}

class FolderTensors final : public TensorSource {
 public:
  FolderTensors(const fs::path& folder, const Config& config)
      : place_(folder.string()), fp8_block_(config.quantization.fp8_block) {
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
    if (formats::is_mxfp4(tensors_, module)) return formats::take_mxfp4(tensors_, module, out, in, place_);
    if (formats::is_fp8(tensors_, module) && !transposed)
      return formats::take_fp8(tensors_, module, out, in, fp8_block_, place_);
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
  formats::Fp8Block fp8_block_;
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
  config.quantization = {};
  return {std::move(config), std::make_unique<BlankTensors>()};
}

}  // namespace graft::model
