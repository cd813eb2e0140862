#include "model/layers/experts.h"

#include "ops/autograd.h"

namespace graft::model {

Experts::Experts(BlockLoader& block, const MixtureConfig& mixture, const MlpConfig& expert)
    : chosen_(mixture.chosen),
      hidden_(block.config().hidden),
      intermediate_(expert.intermediate),
      router_(block.replicated(mixture.router, hidden_, mixture.experts)) {
  router_.is_router = true;
  const std::string stacks = block.path_of(mixture.experts_name);
  for (int64_t index = 0; index < mixture.experts; ++index) {
    MlpConfig own = expert;
    const std::string prefix = fmt::format("{}.{}.", mixture.experts_name, index);
    for (std::string& name : own.in) name.insert(0, prefix);
    own.out.insert(0, prefix);
    const std::vector<Linear*> linears = experts_.emplace_back(block, own).modules().linears;
    linears[0]->stack = {stacks + ".gate_up_proj", index, mixture.experts};
    linears[1]->stack = {stacks + ".down_proj", index, mixture.experts};
  }
}

Modules Experts::modules() {
  Modules all{.linears = {&router_}};
  for (Mlp& expert : experts_) std::ranges::copy(expert.modules().linears, std::back_inserter(all.linears));
  return all;
}

// Each of a token's choices stores a copy of its input, its gate and up, and its output.
MixerMemory Experts::memory(const Adapter& adapter, int64_t ranks) const {
  const int64_t gate_and_up = 2 * intermediate_ / ranks;
  const int64_t router = router_.width() + router_.adapter_values(adapter, ranks);
  return {.stored = router + chosen_ * (gate_and_up + 2 * hidden_), .working = chosen_ * gate_and_up};
}

Tensor Experts::partial(const MixerCall& call, const ops::Activation& x) const {
  const Tensor logits = router_(call.pass, x, &call.overlap.in).value;
  const auto changes = [this](const Adapter& adapter) {
    return std::ranges::any_of(experts_, [&](const Mlp& expert) { return expert.is_changed_by(adapter); });
  };
  const auto mix_rows = [&](const Adapter& adapter, ops::Range rows) {
    return mix(call, adapter, rows_of(x.value, rows), rows_of(logits, rows));
  };
  return call.pass.by_adapter(changes, mix_rows).value;
}

Tensor Experts::mix(const MixerCall& call, const Adapter& adapter, const Tensor& x, const Tensor& router_logits) const {
  Routing* routing = call.pass.batch.routing;
  Tensor probabilities = router_logits.softmax(1, at::kFloat);
  if (routing != nullptr && routing->gradient.defined()) {
    probabilities = ops::differentiable(probabilities, {probabilities}, [added = routing->gradient](const Tensor& d) {
      return std::vector{d + added};
    });
  }
  const auto [top, choices] = probabilities.topk(chosen_, 1);
  const Tensor weights = (top / top.sum(1, true)).view({-1, 1});
  const Tensor counts = choices.flatten().bincount({}, std::ssize(experts_));
  if (routing != nullptr && !routing->gradient.defined()) {
    routing->choices += counts;
    routing->probabilities += probabilities.sum(0);
  }

  // The (token, choice) pairs are sorted by expert, so that each expert takes one run of rows.
  const Tensor order = choices.flatten().argsort(/*stable=*/true, 0);
  const Tensor tokens = order.floor_divide(chosen_);
  const Tensor sizes = counts.cpu();
  const auto inputs = x.index_select(0, tokens).split_with_sizes({sizes.data_ptr<int64_t>(), experts_.size()});
  std::vector<Tensor> outputs;
  for (size_t index = 0; index < experts_.size(); ++index) {
    if (inputs[index].size(0) == 0) continue;
    const Pass own = call.pass.over(adapter, inputs[index].size(0));
    outputs.push_back(experts_[index](own, inputs[index]));
  }
  if (outputs.empty()) return x;  // There are no tokens.
  return (at::cat(outputs) * weights.index_select(0, order))
      .index_select(0, order.argsort())
      .view({-1, chosen_, hidden_})
      .sum(1)
      .type_as(x);
}

}  // namespace graft::model
