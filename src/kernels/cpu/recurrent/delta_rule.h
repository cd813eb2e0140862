// The gated delta rule: see ops::Backend::delta_rule.
#pragma once

#include <span>

#include "kernels/cpu/context.h"
#include "kernels/recurrent.h"

namespace graft::kernels::cpu {

struct DeltaRule {
  RecurrentHeads heads;
  ConstMatrix qkv;        // [tokens, packed width], before the queries and keys are normalised.
  ConstMatrix log_decay;  // [tokens, value heads]
  ConstMatrix beta;       // [tokens, value heads]
  std::span<const Segment> segments;
};

// `out` and `errors` are [tokens, value width]. The errors, v - Sᵀk, are all that the backward pass needs.
// If `states` is empty, each segment starts from a zero state. Otherwise it has a pointer for each segment, to
// [value heads, key size, value size] values that the segment starts from and that are then updated.
void delta_rule_forward(const Context& context, const DeltaRule& rule, std::span<float* const> states, Matrix out,
                        Matrix errors);

struct DeltaRuleGradients {
  Matrix qkv, log_decay, beta;
};

// The segments must have started from zero states.
void delta_rule_backward(const Context& context, const DeltaRule& rule, ConstMatrix errors, ConstMatrix d_out,
                         const DeltaRuleGradients& gradients);

}  // namespace graft::kernels::cpu
