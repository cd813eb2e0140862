#pragma once

#include "ops/backend.h"

namespace graft::ops {

// Mixed precision on a device that has no 16-bit arithmetic. What enters and leaves a product with a weight is rounded
// to `type`, forward and backward, and the sums are in fp32. So it rounds and overflows as the real thing does, but is
// slower than fp32.
template <class Base>
class HalfPrecision final : public Base {
 public:
  template <class... Arguments>
  explicit HalfPrecision(at::ScalarType type, Arguments... arguments) : Base(arguments...), type_(type) {}

  std::string description() const override {
    return Base::description() + (type_ == at::kHalf ? " rounded to fp16" : " rounded to bf16");
  }

  Tensor linear(const Activation& x, const std::vector<LinearPart>& parts) const override {
    std::vector<LinearPart> narrow = parts;
    for (LinearPart& part : narrow) {
      part.weight = narrowed(part.weight);
      part.overlap = nullptr;  // The result is read at once.
    }
    return rounded(Base::linear(rounded(x.value), narrow));
  }

  Tensor project(const Tensor& x, std::span<const Weight* const> weights) const override {
    return this->Backend::project(x, weights);  // NOLINT(bugprone-parent-virtual-call): this one calls `linear`.
  }

  TokenLosses head_loss(const Tensor& x, const Weight& head, const Tensor& labels,
                        const HeadLoss& loss) const override {
    return Base::head_loss(rounded(x), narrowed(head), labels, loss);
  }

 private:
  Tensor rounded(const Tensor& x) const { return x.to(type_).to(at::kFloat); }
  Weight narrowed(const Weight& weight) const {
    return weight.is_packed() ? weight : Weight::of(weight.values.to(type_), weight.transposed);
  }

  at::ScalarType type_;
};

}  // namespace graft::ops
