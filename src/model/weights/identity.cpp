#include "model/weights/identity.h"

#include <set>

#include "base/checksum.h"

namespace graft::model {
namespace {

constexpr int64_t kSampledStretches = 16;  // They are spread evenly. A small tensor is covered whole.
constexpr int64_t kStretchValues = 2048;

uint64_t sample_checksum(const Tensor& tensor) {
  const Tensor values = data_of(tensor).flatten();
  const int64_t stride = std::max(kStretchValues, values.numel() / kSampledStretches);
  uint64_t hash = 0;
  for (int64_t first = 0; first < values.numel(); first += stride) {
    Tensor stretch = values.slice(0, first, first + kStretchValues);
    // Only the bits that both 16-bit types keep, because a bf16 model is often saved again in fp16 or fp32.
    if (stretch.is_floating_point()) stretch = stretch.to(at::kBFloat16).to(at::kHalf);
    stretch = stretch.contiguous();
    hash = checksum({static_cast<const char*>(stretch.const_data_ptr()), stretch.nbytes()}, hash);
  }
  formats::release_pages(tensor);
  return hash;
}

}  // namespace

formats::WeightsIdentity identify(const Decoder& base) {
  std::set<const Tensor*> projection_weights;
  for (const Projection* projection : base.projections()) projection_weights.insert(&projection->weight.values);
  // The hashes are added up, so the order of the parameters doesn't matter.
  uint64_t of_projections = 0;
  uint64_t of_others = 0;
  for (const ConstParameter& parameter : base.parameters(no_adapter())) {
    const uint64_t hash = checksum(parameter.name, sample_checksum(*parameter.tensor));
    (projection_weights.contains(parameter.tensor) ? of_projections : of_others) += hash;
  }
  return {.projections = fmt::format("{:016x}", of_projections),
          .others = fmt::format("{:016x}", of_others),
          .prequantized = base.config.is_bitsandbytes()};
}

uint64_t fingerprint(const Decoder& base) {
  constexpr size_t kSampleBytes = 4096;
  uint64_t hash = checksum(base.config.json.dump());
  for (const ConstParameter& parameter : base.parameters(no_adapter())) {
    const Tensor& tensor = *parameter.tensor;
    hash = checksum({static_cast<const char*>(tensor.data_ptr()), std::min(tensor.nbytes(), kSampleBytes)}, hash);
    formats::release_pages(tensor);
  }
  return hash;
}

}  // namespace graft::model
