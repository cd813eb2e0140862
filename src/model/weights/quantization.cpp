#include "model/weights/quantization.h"

#include "formats/weights_file.h"

namespace graft::model {

std::vector<const Projection*> quantizable(const Decoder& decoder, const Adapter& adapter) {
  std::vector<const Projection*> projections;
  if (decoder.config.is_bitsandbytes() || decoder.config.is_quantized_gguf()) return projections;
  for (const Stage& stage : decoder.stages) {
    for (const Linear* linear : stage.mixer.linears()) {
      for (const Projection& part : linear->parts) {
        const auto& encoding = part.weight.encoding;
        const bool has_four_bits = encoding && encoding->kind == kernels::RowEncoding::Kind::kMxfp4;
        if (!linear->is_router && !has_four_bits && adapter.replacement(part.name, ".weight") == nullptr)
          projections.push_back(&part);
      }
    }
  }
  return projections;
}

void quantize(Projection& projection, const ops::Backend& backend) {
  const Tensor original = projection.weight.values;
  projection.weight = backend.quantize_nf4(
      ops::Weight::of(projection.weight.dense().to(backend.device()), projection.weight.transposed));
  projection.weight.scales.copy_(ops::double_quantized(projection.weight.scales));
  formats::release_pages(original);
}

}  // namespace graft::model
