#include "model/mixers/router.h"

#include <cmath>
#include <limits>

#include "ops/autograd.h"

namespace graft::model {

Router::Router(BlockLoader& block, const MixtureConfig& mixture)
    : config_(mixture.router),
      chosen_(mixture.chosen),
      linear_(block.replicated(config_.name, block.config().hidden, mixture.experts, config_.bias)) {
  linear_.is_router = !config_.is_module;
  if (!config_.choice_bias.empty()) choice_bias_ = block.constant(config_.choice_bias, mixture.experts, 0);
  if (!config_.input_gain.empty())
    input_gain_ = block.replicated_bare(config_.input_gain, block.config().hidden).starting_at(1);
  if (!config_.expert_scales.empty())
    expert_scales_ = block.replicated_bare(config_.expert_scales, mixture.experts).starting_at(1);
}

Modules Router::modules() {
  Modules modules{.linears = {&linear_}};
  if (choice_bias_) modules.constants.push_back(&*choice_bias_);
  if (input_gain_) modules.bare.push_back(&*input_gain_);
  if (expert_scales_) modules.bare.push_back(&*expert_scales_);
  return modules;
}

Tensor Router::scores_of(const MixerCall& call, const ops::Activation& x) const {
  const Pass& pass = call.pass;
  ops::Activation input = x;
  if (input_gain_) {
    const Tensor gain = input_gain_->value / std::sqrt(static_cast<double>(pass.config.hidden));
    input = pass.backend.norm(x.value, {.gain = gain, .epsilon = pass.config.norm.epsilon});
  }
  const Tensor logits = linear_(pass, input, &call.overlap.in).value.to(at::kFloat);
  return config_.scores == RouterConfig::Scores::kSoftmax ? logits.softmax(1) : logits.sigmoid();
}

Tensor Router::choose(const Pass& pass, const Tensor& scores) const {
  Tensor ranked = choice_bias_ ? scores + pass.backend.upload(choice_bias_->value) : scores;
  if (config_.chosen_groups < config_.groups) {
    const Tensor by_group = ranked.unflatten(1, {config_.groups, scores.size(1) / config_.groups});
    const Tensor of_groups = std::get<0>(by_group.topk(config_.ranking_experts, 2)).sum(2);
    const Tensor best_groups = std::get<1>(of_groups.topk(config_.chosen_groups, 1));
    const Tensor is_left_out = of_groups.new_ones(of_groups.sizes(), at::kBool).scatter_(1, best_groups, false);
    ranked = by_group.masked_fill(is_left_out.unsqueeze(2), -std::numeric_limits<float>::infinity()).flatten(1);
  }
  return std::get<1>(ranked.topk(chosen_, 1));
}

Router::Choices Router::operator()(const MixerCall& call, const ops::Activation& x) const {
  Tensor scores = scores_of(call, x);
  const Tensor experts = choose(call.pass, data_of(scores));
  if (Routing* routing = call.pass.batch.routing; routing != nullptr && routing->gradient.defined()) {
    scores = ops::differentiable(scores, {scores},
                                 [added = routing->gradient](const Tensor& d) { return std::vector{d + added}; });
  } else if (routing != nullptr) {
    // bincount would wait for the device.
    routing->choices += scores.new_zeros(scores.sizes()).scatter_(1, experts, 1).sum(0);
    routing->probabilities += scores.sum(0);
  }
  Tensor weights = scores.gather(1, experts);
  if (config_.normalizes) weights = weights / (weights.sum(1, true) + config_.epsilon);
  if (expert_scales_) weights = weights * expert_scales_->value.index_select(0, experts.flatten()).view_as(weights);
  return {experts, multiplied(weights, config_.scale).value};
}

}  // namespace graft::model
