#include "formats/scaled_weights.h"

#include <fmt/ranges.h>

namespace graft::formats {
namespace {

using kernels::RowEncoding;

Tensor take_exactly(NamedTensors& tensors, const std::string& name, at::IntArrayRef shape, at::ScalarType type,
                    const std::string& place) {
  const auto entry = tensors.extract(name);
  if (!entry) throw InputError("{}: tensor {} is missing", place, name);
  const Tensor& tensor = entry.mapped();
  if (tensor.sizes() != shape || tensor.scalar_type() != type) {
    throw InputError("{}: tensor {} is {} {}, but the configuration calls for {} {}", place, name,
                     c10::toString(tensor.scalar_type()), tensor.sizes().vec(), c10::toString(type), shape.vec());
  }
  return tensor;
}

}  // namespace

bool is_fp8(const NamedTensors& tensors, const std::string& module) {
  return tensors.contains(module + ".weight_scale_inv");
}

bool is_mxfp4(const NamedTensors& tensors, const std::string& module) {
  return tensors.contains(module + ".weight_blocks");
}

// Despite their name, the scales multiply. Each row gets a copy of its own, so that rows can be sharded freely.
ops::Weight take_fp8(NamedTensors& tensors, const std::string& module, int64_t out, int64_t in, Fp8Block block,
                     const std::string& place) {
  const Tensor values = take_exactly(tensors, module + ".weight", {out, in}, at::kFloat8_e4m3fn, place);
  const Tensor stored = std::move(tensors.extract(module + ".weight_scale_inv").mapped());
  tensors.erase(module + ".activation_scale");  // Activations are never rounded to FP8.
  if (stored.numel() == 1) block = {out, in};
  const std::vector<int64_t> shape = {kernels::ceil_div(out, block[0]), kernels::ceil_div(in, block[1])};
  if (!stored.is_floating_point() || (stored.numel() != 1 && stored.sizes() != at::IntArrayRef(shape))) {
    throw InputError("{}: tensor {}.weight_scale_inv is {} {}, but weight_block_size calls for {} scales", place,
                     module, c10::toString(stored.scalar_type()), stored.sizes().vec(), shape);
  }
  const Tensor scales = stored.to(at::kFloat).view(shape).index_select(0, at::arange(out).floor_divide(block[0]));
  release_pages(stored);
  const RowEncoding encoding{RowEncoding::Kind::kFp8, "FP8", std::min(block[1], in), std::min(block[1], in)};
  return {.values = values.view(at::kByte),
          .scales = scales,
          .out = out,
          .in = in,
          .encoding = std::make_shared<const RowEncoding>(encoding)};
}

ops::Weight take_mxfp4(NamedTensors& tensors, const std::string& module, int64_t out, int64_t in,
                       const std::string& place) {
  constexpr int64_t kBlock = kernels::kMxfp4Block;
  if (in % kBlock != 0)
    throw InputError("{}: {} is in MXFP4, but its {} inputs aren't a multiple of {}", place, module, in, kBlock);
  const RowEncoding encoding{RowEncoding::Kind::kMxfp4, "MXFP4", kBlock, kBlock / 2};
  const Tensor codes =
      take_exactly(tensors, module + ".weight_blocks", {out, in / kBlock, kBlock / 2}, at::kByte, place);
  return {.values = codes.flatten(1),
          .scales = take_exactly(tensors, module + ".weight_scales", {out, in / kBlock}, at::kByte, place),
          .out = out,
          .in = in,
          .encoding = std::make_shared<const RowEncoding>(encoding)};
}

}  // namespace graft::formats
