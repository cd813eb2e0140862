#include "model/mixers/delta_rule.h"

#include <ATen/ops/softplus.h>

#include "model/random_matrices.h"

namespace graft::model {
namespace {

std::vector<int64_t> packed_sections(const kernels::RecurrentHeads& heads) {
  return {heads.key_width(), heads.key_width(), heads.value_width()};
}

Linear load_inputs(BlockLoader& block, const DeltaRuleConfig& config) {
  const int64_t hidden = block.config().hidden;
  const kernels::RecurrentHeads& heads = config.heads;
  Linear in = block.column_parallel({config.qkv}, hidden, packed_sections(heads));
  const Linear others = block.column_parallel({config.gate, config.beta, config.step}, hidden,
                                              {heads.value_width(), heads.value, heads.value});
  std::ranges::copy(others.parts, std::back_inserter(in.parts));
  return in;
}

}  // namespace

DeltaRule::DeltaRule(BlockLoader& block, const DeltaRuleConfig& config)
    : heads_(config.heads),
      taps_(config.taps),
      in_(load_inputs(block, config)),
      out_(block.row_parallel(config.out, heads_.value_width())),
      norm_(block.replicated_norm(config.norm, heads_.value_size, {.epsilon = block.config().norm.epsilon})),
      convolution_(block.bare(config.convolution, packed_sections(heads_), {1, taps_})),
      log_rate_(block.bare(config.log_rate, {heads_.value})),
      step_bias_(block.bare(config.step_bias, {heads_.value}).starting_at(1)) {
  // These are transformers' starting values.
  log_rate_.draw = [](int64_t count, uint64_t key) { return (uniform_matrix(1, count, key) * 15.99 + 0.01).log(); };
}

MixerTraits DeltaRule::traits() const {
  return {.state_values = history_size(heads_) + heads_.state_size(), .heads = heads_.key};
}

// The convolution, its activation and the gating are computed again in the backward pass. What is stored is the input
// projections, and the rule's outputs and errors.
MixerMemory DeltaRule::memory(const Adapter& adapter, int64_t ranks) const {
  const int64_t adapters = in_.adapter_values(adapter, ranks) + out_.adapter_values(adapter, ranks);
  return {.stored = (in_.width() + 2 * heads_.value_width() + 5 * heads_.value) / ranks + adapters,
          .working = (2 * in_.width() + 2 * heads_.packed_width()) / ranks};
}

Tensor DeltaRule::partial(const MixerCall& call, const ops::Activation& x) const {
  const Pass& pass = call.pass;
  const ops::Backend& backend = pass.backend;
  const int64_t ranks = in_.parts[0].partition.ranks;
  const kernels::RecurrentHeads heads = heads_.shard(ranks);
  // A sequence's state is the convolution's history, and then the heads' matrices.
  const int64_t history = history_size(heads);

  const auto inputs =
      in_(pass, x, &call.overlap.in)
          .value.split_with_sizes({heads.packed_width(), heads.value_width(), heads.value, heads.value}, 1);
  const ops::Activation convolved =
      backend.causal_convolution(inputs[0], convolution_.value, call.recurrence({0, history}));
  const ops::Activation qkv = backend.activate(convolved, kernels::Nonlinearity::kSilu, /*gated=*/false);
  const Tensor beta = inputs[2].to(at::kFloat).sigmoid();
  const Tensor log_decay = -log_rate_.value.exp() * at::softplus(inputs[3].to(at::kFloat) + step_bias_.value);
  const Tensor mixed = backend.delta_rule(qkv, log_decay, beta, heads, call.recurrence({history, heads.state_size()}));
  const ops::Activation gate_and_normed = backend.side_by_side({inputs[1], norm_.by_head(pass, mixed)});
  return out_.partial(pass, backend.activate(gate_and_normed, kernels::Nonlinearity::kSilu, /*gated=*/true),
                      &call.overlap.out);
}

}  // namespace graft::model
