#pragma once

#include "base/spelling.h"
#include "model/weights/rounding.h"

namespace graft::exporting {

// Converts the tensor to another floating-point type. Throws an InputError if a value is not finite there.
// The default rounding is the one for weights that hold a trained update.
inline Tensor narrowed(const Tensor& tensor, at::ScalarType type, const std::string& name,
                       model::Rounding rounding = model::Rounding::kStochastic) {
  Tensor result = model::rounded(tensor, type, rounding, name);
  const auto [least, most] = result.aminmax();
  if (std::isfinite(least.item<double>()) && std::isfinite(most.item<double>())) return result;
  const auto largest = tensor.abs().max().item<double>();
  if (!std::isfinite(largest)) throw InputError("tensor {} holds NaN or infinity; check the model's weights", name);
  throw InputError("tensor {} reaches {:.6g}, which overflows {}", name, largest,
                   type == at::kHalf ? fmt::format("fp16; use {} or fp32", spell("dtype", "bf16"))
                                     : "bf16; use " + spell("dtype", "fp32"));
}

}  // namespace graft::exporting
