#include "model/weights/quantization.h"

#include "formats/weights_file.h"

namespace graft::model {

std::vector<const Projection*> quantizable(const Decoder& decoder, const Adapter& adapter) {
  std::vector<const Projection*> projections;
  if (decoder.config.prequantized) return projections;
  for (const Stage& stage : decoder.stages) {
    for (const Linear* linear : stage.mixer.linears()) {
      for (const Projection& part : linear->parts) {
        if (!linear->is_router && adapter.replacement(part.name, ".weight") == nullptr) projections.push_back(&part);
      }
    }
  }
  return projections;
}

void quantize(Projection& projection, const ops::Backend& backend) {
  const Tensor original = projection.weight.values;
  projection.weight =
      backend.quantize_nf4(ops::Weight::of(original.to(backend.device()), projection.weight.transposed));
  projection.weight.scales.copy_(ops::double_quantized(projection.weight.scales));
  formats::release_pages(original);
}

}  // namespace graft::model
