// CpuBackend's operations that carry a state along each row.
#include "kernels/cpu/recurrent/convolution.h"
#include "kernels/cpu/recurrent/delta_rule.h"
#include "kernels/cpu/recurrent/state_space.h"
#include "ops/autograd.h"
#include "ops/cpu/backend.h"
#include "ops/cpu/views.h"

namespace graft::ops {
namespace {

// Each segment's state, or nothing in training.
std::vector<float*> state_pointers(const Recurrence& recurrence) {
  std::vector<float*> pointers;
  if (!recurrence.states.defined()) return pointers;
  const cpu::Matrix states = view(recurrence.states);
  for (const int64_t slot : recurrence.slots) pointers.push_back(states.row(slot));
  return pointers;
}

}  // namespace

Activation CpuBackend::causal_convolution(const Tensor& x, const Tensor& weight, const Recurrence& recurrence) const {
  const Tensor by_tap = data_of(weight).squeeze(1).t().contiguous();
  const auto forward = [this, in = data_of(x), by_tap, recurrence] {
    Tensor y = empty(in.sizes());
    cpu::convolution_forward(context_, {view(by_tap), recurrence.segments}, view(in), state_pointers(recurrence),
                             view(y));
    return y;
  };
  const auto backward = [this, in = data_of(x), by_tap, segments = recurrence.segments,
                         trains = needs_gradient(weight)](const Tensor& d_y) {
    const Tensor d_x = empty(in.sizes());
    const Tensor d_weight = trains ? empty(by_tap.sizes()) : Tensor();
    cpu::convolution_backward(context_, {view(by_tap), segments}, view(in), view(d_y.contiguous()), view(d_x),
                              floats(d_weight));
    return std::vector{d_x, trains ? d_weight.t().unsqueeze(1) : Tensor()};
  };
  // Running it again would move a sequence's state on again.
  if (recurrence.states.defined()) return forward();
  return {differentiable(forward(), {x, weight}, backward), forward};
}

Tensor CpuBackend::delta_rule(const Activation& qkv, const Tensor& log_decay, const Tensor& beta,
                              const RecurrentHeads& heads, const Recurrence& recurrence) const {
  const Tensor g = data_of(log_decay).contiguous(), b = data_of(beta).contiguous();
  const Tensor out = empty({g.size(0), heads.value_width()}), errors = empty(out.sizes());
  cpu::delta_rule_forward(context_, {heads, view(qkv.value), view(g), view(b), recurrence.segments},
                          state_pointers(recurrence), view(out), view(errors));
  const auto backward = [this, input = qkv.keep(), g, b, errors, heads,
                         segments = recurrence.segments](const Tensor& d_out) {
    const Tensor in = input();
    const Tensor d_in = empty(in.sizes()), d_g = empty(g.sizes()), d_b = empty(b.sizes());
    cpu::delta_rule_backward(context_, {heads, view(in), view(g), view(b), segments}, view(errors),
                             view(d_out.contiguous()), {view(d_in), view(d_g), view(d_b)});
    return std::vector{d_in, d_g, d_b};
  };
  return differentiable(out, {qkv.value, log_decay, beta}, backward);
}

Tensor CpuBackend::state_space(const Activation& x_b_c, const Tensor& log_decay, const Tensor& step, const Tensor& skip,
                               const RecurrentHeads& heads, const Recurrence& recurrence) const {
  const Tensor g = data_of(log_decay).contiguous(), steps = data_of(step).contiguous(), skips = data_of(skip);
  const Tensor out = empty({g.size(0), heads.value_width()});
  cpu::state_space_forward(context_,
                           {heads, view(x_b_c.value), view(g), view(steps), floats(skips), recurrence.segments},
                           state_pointers(recurrence), view(out));
  const auto backward = [this, input = x_b_c.keep(), g, steps, skips, heads, segments = recurrence.segments,
                         skip_trains = needs_gradient(skip)](const Tensor& d_out) {
    const Tensor in = input();
    const Tensor d_in = empty(in.sizes()), d_g = empty(g.sizes()), d_steps = empty(g.sizes());
    cpu::state_space_backward(context_, {heads, view(in), view(g), view(steps), floats(skips), segments},
                              view(d_out.contiguous()), {view(d_in), view(d_g), view(d_steps)});
    Tensor d_skips;
    if (skip_trains) d_skips = (d_out * in.slice(1, 0, heads.value_width())).sum(0).view({heads.value, -1}).sum(1);
    return std::vector{d_in, d_g, d_steps, d_skips};
  };
  return differentiable(out, {x_b_c.value, log_decay, step, skip}, backward);
}

}  // namespace graft::ops
