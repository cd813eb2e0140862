// The values of the `precision` option, apart from `auto`, and what each one can be used for.
#pragma once

#include <algorithm>
#include <string_view>

#include "base/error.h"
#include "ops/cpu/precision.h"

namespace graft::workflows {

struct PrecisionTraits {
  // The type of the operands. Only the CPU's fused kernels have integer products.
  enum class Operands { kFp32, kInteger, kBf16, kFp16 };

  std::string_view name;
  Operands operands;
  ops::Precision on_cpu;        // The arithmetic of the CPU's fused kernels.
  bool trains_weights = false;  // It can be used when the model's own weights train, and not only an adapter.
  bool auto_may_choose = false;

  bool is_integer() const { return operands == Operands::kInteger; }
  bool is_half() const { return operands == Operands::kBf16 || operands == Operands::kFp16; }
};

// clang-format off
inline constexpr PrecisionTraits kPrecisions[] = {
    // name        operands                             on_cpu                      trains_weights  auto_may_choose
    {"fp32",       PrecisionTraits::Operands::kFp32,    ops::Precision::kFp32,      true,           true},
    {"int16",      PrecisionTraits::Operands::kInteger, ops::Precision::kInt16,     false,          true},
    {"int16-bf16", PrecisionTraits::Operands::kInteger, ops::Precision::kInt16Bf16, true,           true},
    {"int16-int8", PrecisionTraits::Operands::kInteger, ops::Precision::kInt16Int8, false,          true},
    {"int8",       PrecisionTraits::Operands::kInteger, ops::Precision::kInt8,      false,          false},
    {"bf16",       PrecisionTraits::Operands::kBf16,    ops::Precision::kBf16,      true,           true},
    {"fp16",       PrecisionTraits::Operands::kFp16,    ops::Precision::kFp32,      true,           false}};
// clang-format on

inline const PrecisionTraits& precision_named(std::string_view name) {
  const auto* found = std::ranges::find(kPrecisions, name, &PrecisionTraits::name);
  if (found == std::end(kPrecisions)) throw InputError("{:?} is not a precision", name);
  return *found;
}

}  // namespace graft::workflows
