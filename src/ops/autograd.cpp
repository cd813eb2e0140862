#include "ops/autograd.h"

#include <torch/csrc/autograd/custom_function.h>

namespace graft::ops {
namespace {

using torch::autograd::AutogradContext;

struct Call : torch::CustomClassHolder {
  Tensor output;
  Backward backward;
  std::vector<size_t> wanted;  // The inputs that need a gradient.
};

struct Fused : torch::autograd::Function<Fused> {
  static Tensor forward(AutogradContext* context, at::TensorList /*inputs*/, const c10::intrusive_ptr<Call>& call) {
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return std::exchange(call->output, {});
  }

  static std::vector<Tensor> backward(AutogradContext* context, const std::vector<Tensor>& d_outputs) {
    const auto call = c10::static_intrusive_pointer_cast<Call>(context->saved_data["call"].toCapsule());
    std::vector<Tensor> all = call->backward(d_outputs[0]);
    std::vector<Tensor> gradients(call->wanted.size() + 1);  // The last is for `call`.
    for (size_t i = 0; i < call->wanted.size(); ++i) gradients[i] = std::move(all.at(call->wanted[i]));
    return gradients;
  }
};

}  // namespace

Tensor differentiable(const Tensor& output, const std::vector<Tensor>& inputs, Backward backward) {
  const auto call = c10::make_intrusive<Call>();
  std::vector<Tensor> wanted;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!needs_gradient(inputs[i])) continue;
    call->wanted.push_back(i);
    wanted.push_back(inputs[i]);
  }
  if (wanted.empty()) return output;
  call->output = data_of(output);
  call->backward = std::move(backward);
  return Fused::apply(at::TensorList(wanted), call);
}

Tensor Inlet::attach(const Tensor& value, const Backend& backend) {
  gradient_ = std::make_shared<Tensor>();
  const Tensor anchor = at::empty({}, value.options()).requires_grad_();
  return differentiable(value, {anchor}, [sum = gradient_, &backend](const Tensor& gradient) {
    *sum = sum->defined() ? backend.add(*sum, gradient) : gradient;
    return std::vector<Tensor>(1);
  });
}

Tensor Outlet::detach(const Tensor& value) {
  if (graft::needs_gradient(value)) {
    gradient_ = std::make_shared<Tensor>();
    root_ = differentiable(at::empty({}, value.options()), {value},
                           [gradient = gradient_](const Tensor&) { return std::vector{std::exchange(*gradient, {})}; });
  }
  return data_of(value);
}

void Outlet::backward(Tensor gradient) {
  const Tensor root = std::exchange(root_, {});
  if (!root.defined() || !gradient.defined()) return;
  *gradient_ = std::move(gradient);
  root.backward(data_of(root));  // Nothing reads the root's own gradient, and making one would take a GPU a launch.
}

}  // namespace graft::ops
