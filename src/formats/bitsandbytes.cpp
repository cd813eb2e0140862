#include "formats/bitsandbytes.h"

#include "base/settings.h"
#include "kernels/types.h"

namespace graft::formats {
namespace {

using kernels::ceil_div;

constexpr const char* kState = ".quant_state.bitsandbytes__nf4";

// Whatever type they are stored under. Any number of them, if `count` is negative.
Tensor take_bytes(NamedTensors& tensors, const std::string& name, int64_t count, const std::string& place) {
  const auto entry = tensors.extract(name);
  if (!entry) throw InputError("{}: tensor {} is missing", place, name);
  Tensor bytes = entry.mapped().flatten().view(at::kByte);
  if (count >= 0 && bytes.numel() != count)
    throw InputError("{}: tensor {} has {} bytes, but the configuration calls for {}", place, name, bytes.numel(),
                     count);
  return bytes;
}

}  // namespace

bool is_nf4(const NamedTensors& tensors, const std::string& module) {
  return tensors.contains(module + ".weight" + kState);
}

ops::Weight take_nf4(NamedTensors& tensors, const std::string& module, int64_t out, int64_t in,
                     const std::string& place) {
  const std::string name = module + ".weight";
  const std::string state_place = fmt::format("{}: tensor {}{}", place, name, kState);
  const Tensor text = take_bytes(tensors, name + kState, -1, place);
  const Settings state(parse_json({static_cast<const char*>(text.data_ptr()), text.nbytes()}, state_place),
                       state_place);
  state.require(state.json().value("shape", Json()) == Json({out, in}), "shape", fmt::format("[{},{}]", out, in));
  const int64_t block = state.size("blocksize");
  if (block % kernels::kNf4Block != 0) state.refuse("blocksize", "multiples of 64 are");

  const auto floats = [&](const char* part, int64_t count) {
    return take_tensor(tensors, name + part, {count}, place).to(at::kFloat);
  };
  if (!floats(".quant_map", 16).equal(at::tensor(at::ArrayRef<float>(kernels::kNf4Codes))))
    throw InputError("{}: tensor {}.quant_map isn't NF4's table", place, name);

  const int64_t blocks = ceil_div(out * in, block);
  const auto spread = [](const Tensor& values, int64_t times, int64_t count) {
    return values.index_select(0, at::arange(count).floor_divide(times));
  };
  Tensor scales;
  if (state.has("nested_offset")) {
    const int64_t group = state.size("nested_blocksize");
    const Tensor codes = take_bytes(tensors, name + ".absmax", blocks, place).to(at::kLong);
    scales = floats(".nested_quant_map", 256).take(codes) *
                 spread(floats(".nested_absmax", ceil_div(blocks, group)), group, blocks) +
             state.get<double>("nested_offset");
  } else {
    scales = floats(".absmax", blocks);
  }
  return {take_bytes(tensors, name, ceil_div(out * in, 2), place),
          spread(scales, block / kernels::kNf4Block, ceil_div(out * in, kernels::kNf4Block)), out, in};
}

}  // namespace graft::formats
