#include "formats/bitsandbytes.h"

#include "base/settings.h"
#include "kernels/types.h"

namespace graft::formats {
namespace {

using kernels::ceil_div;

constexpr const char* kNf4State = ".quant_state.bitsandbytes__nf4";
constexpr const char* kFp4State = ".quant_state.bitsandbytes__fp4";

// A sign, two bits of exponent and one of mantissa, scaled so that the largest value is 1.
constexpr std::array<float, 16> kFp4Codes = {0, 1.0F / 192,  2.0F / 3,  1,  1.0F / 3,  0.5F,  1.0F / 6,  0.25F,
                                             0, -1.0F / 192, -2.0F / 3, -1, -1.0F / 3, -0.5F, -1.0F / 6, -0.25F};

// Removes a tensor of any dtype, and returns its bytes. There must be `count` of them, unless that is negative.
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

bool is_4bit(const NamedTensors& tensors, const std::string& module) {
  return tensors.contains(module + ".weight" + kNf4State) || tensors.contains(module + ".weight" + kFp4State);
}

ops::Weight take_4bit(NamedTensors& tensors, const std::string& module, int64_t out, int64_t in,
                      const std::string& place) {
  const std::string name = module + ".weight";
  const bool is_fp4 = tensors.contains(name + kFp4State);
  const std::string state_name = name + (is_fp4 ? kFp4State : kNf4State);
  const std::string state_place = fmt::format("{}: tensor {}", place, state_name);
  const Tensor text = take_bytes(tensors, state_name, -1, place);
  read_into_memory({text});
  const Settings state(parse_json({static_cast<const char*>(text.data_ptr()), text.nbytes()}, state_place),
                       state_place);
  state.require(state.json().value("shape", Json()) == Json({out, in}), "shape", fmt::format("[{},{}]", out, in));
  const int64_t block = state.size("blocksize");
  if (block % kernels::kNf4Block != 0) state.refuse("blocksize", "multiples of 64 are");

  const auto floats = [&](const char* part, int64_t count) {
    const Tensor stored = take_tensor(tensors, name + part, {count}, place);
    read_into_memory({stored});
    return stored.to(at::kFloat);
  };
  const std::array<float, 16>& code_values = is_fp4 ? kFp4Codes : kernels::kNf4Codes;
  if (!floats(".quant_map", 16).allclose(at::tensor(at::ArrayRef<float>(code_values))))
    throw InputError("{}: tensor {}.quant_map isn't {}'s table", place, name, is_fp4 ? "FP4" : "NF4");

  const int64_t blocks = ceil_div(out * in, block);
  const auto spread = [](const Tensor& values, int64_t times, int64_t count) {
    return values.index_select(0, at::arange(count).floor_divide(times));
  };
  Tensor scales;
  if (state.has("nested_offset")) {
    const int64_t group = state.size("nested_blocksize");
    const Tensor codes = take_bytes(tensors, name + ".absmax", blocks, place);
    read_into_memory({codes});
    scales = floats(".nested_quant_map", 256).take(codes.to(at::kLong)) *
                 spread(floats(".nested_absmax", ceil_div(blocks, group)), group, blocks) +
             state.get<double>("nested_offset");
  } else {
    scales = floats(".absmax", blocks);
  }
  return {.values = take_bytes(tensors, name, ceil_div(out * in, 2), place),
          .scales = spread(scales, block / kernels::kNf4Block, ceil_div(out * in, kernels::kNf4Block)),
          .out = out,
          .in = in,
          .code_values = &code_values};
}

}  // namespace graft::formats
