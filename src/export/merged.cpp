#include "export/merged.h"

#include "base/progress.h"
#include "base/spelling.h"
#include "export/narrowing.h"
#include "formats/safetensors.h"
#include "formats/scaled_weights.h"
#include "model/weights/expert_stacks.h"

namespace graft::exporting {

namespace {

// The merged model isn't quantised, so any FP8 among these is expanded. A vector in f32 keeps its type, because a
// router's choice depends on small differences between its biases.
std::vector<formats::PlannedTensor> carried_tensors(const model::MergedModel& merged, at::ScalarType type) {
  std::vector<formats::PlannedTensor> planned;
  formats::NamedTensors left = merged.carried;
  for (const auto& [name, tensor] : merged.carried) {
    const std::string module = name.substr(0, name.rfind('.'));
    if (!name.ends_with(".weight") || tensor.dim() != 2 || !formats::is_fp8(left, module)) continue;
    const ops::Weight weight =
        formats::take_fp8(left, module, tensor.size(0), tensor.size(1), merged.fp8_block, merged.config.place);
    planned.push_back({name, tensor.sizes().vec(), type, [weight, type] {
                         Tensor values = weight.dense().to(type);
                         formats::release_pages(weight.values);
                         return values;
                       }});
  }
  for (const auto& [name, tensor] : left) {
    const bool keeps_type = !tensor.is_floating_point() || (tensor.dim() == 1 && tensor.scalar_type() == at::kFloat);
    const at::ScalarType own_type = keeps_type ? tensor.scalar_type() : type;
    planned.push_back({name, tensor.sizes().vec(), own_type, [stored = tensor, own_type] {
                         Tensor values = stored.to(own_type, /*non_blocking=*/false, /*copy=*/true);
                         formats::release_pages(stored);
                         return values;
                       }});
  }
  return planned;
}

}  // namespace

Json config_for(Json config, at::ScalarType type) {
  // transformers 4 reads only the second key.
  for (const char* key : {"dtype", "torch_dtype"})
    config[key] = type == at::kFloat ? "float32" : type == at::kHalf ? "float16" : "bfloat16";
  config.erase("auto_map");  // It names Python files that stay with the base; transformers has every family built in.
  config.erase("_name_or_path");  // It names the base, often by a path on the machine that saved it.
  return config;
}

void check_merged(const model::MergedModel& merged) {
  for (const auto& [name, tensor] : merged.carried) {
    if (name.find(".quant_state.") == std::string::npos) continue;
    throw InputError("{}: is quantised outside its text model too, as in {}; merge into the unquantised model, with {}",
                     merged.config.place, name, spell("model"));
  }
}

void write_merged(const model::MergedModel& merged, at::ScalarType type, model::Rounding rounding, int64_t shard_bytes,
                  const fs::path& folder) {
  check_merged(merged);
  Progress progress("merge", std::ssize(merged.tensors));
  int64_t done = 0;
  std::vector<formats::PlannedTensor> planned;
  planned.reserve(merged.tensors.size());
  for (const model::MergedTensor& tensor : merged.tensors) {
    planned.push_back({tensor.name, tensor.shape, type, [&] {
                         Tensor values = narrowed(tensor.compute(), type, tensor.name, rounding);
                         progress.update(++done);
                         return values;
                       }});
  }
  std::ranges::move(carried_tensors(merged, type), std::back_inserter(planned));
  formats::write_model_weights(folder, model::in_saved_layout(std::move(planned), merged.config), shard_bytes);
  write_json(folder / "config.json", config_for(merged.config.json, type));
}

}  // namespace graft::exporting
