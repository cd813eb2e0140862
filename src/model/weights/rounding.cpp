#include "model/weights/rounding.h"

#include <ATen/Parallel.h>

#include <cmath>

#include "base/random.h"

namespace graft::model {
namespace {

// `nearest` holds `exact` rounded to nearest. Moves each value to its other neighbour with the probability
// |exact - nearest| / |other - nearest|, which makes its expectation the exact value.
template <class Narrow>
void move_some_to_other_neighbour(const Tensor& exact, const Tensor& nearest, uint64_t key) {
  constexpr int64_t kValuesPerTask = 1 << 14;
  const float* from = exact.const_data_ptr<float>();
  auto* to = nearest.mutable_data_ptr<Narrow>();
  at::parallel_for(0, exact.numel(), kValuesPerTask, [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const float error = std::abs(from[i]) - std::abs(static_cast<float>(to[i]));
      // The bits are a sign and a magnitude, so adding 1 steps away from zero.
      const Narrow other(static_cast<uint16_t>(to[i].x + (error > 0 ? 1 : -1)), Narrow::from_bits());
      const float step = std::abs(static_cast<float>(other) - static_cast<float>(to[i]));
      // This is false for an error of 0. It is also false if the value or its neighbour isn't finite.
      const bool moves = uniform(derive(key, i)) * step < std::abs(error);
      to[i].x = moves ? other.x : to[i].x;
    }
  });
}

}  // namespace

Tensor rounded(const Tensor& tensor, at::ScalarType type, Rounding rounding, std::string_view name) {
  if (rounding == Rounding::kNearest || type == at::kFloat || type == tensor.scalar_type()) return tensor.to(type);
  const Tensor exact = data_of(tensor).to(at::kCPU, at::kFloat).contiguous();
  Tensor result = exact.to(type);
  if (type == at::kHalf) {
    move_some_to_other_neighbour<c10::Half>(exact, result, derive(0, name));
  } else {
    move_some_to_other_neighbour<c10::BFloat16>(exact, result, derive(0, name));
  }
  return result;
}

}  // namespace graft::model
