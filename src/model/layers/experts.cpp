#include "model/layers/experts.h"

#include "ops/autograd.h"

namespace graft::model {

Experts::Experts(BlockLoader& block, const MixtureConfig& mixture, const MlpConfig& expert)
    : chosen_(mixture.chosen),
      hidden_(block.config().hidden),
      intermediate_(expert.intermediate),
      normalizes_(mixture.normalizes),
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
  if (mixture.shared) shared_ = {Mlp(block, *mixture.shared), block.replicated(mixture.shared_gate, hidden_, 1)};
}

Modules Experts::modules() {
  Modules all{.linears = {&router_}};
  for (Mlp& expert : experts_) std::ranges::copy(expert.modules().linears, std::back_inserter(all.linears));
  if (!shared_) return all;
  std::ranges::copy(shared_->expert.modules().linears, std::back_inserter(all.linears));
  all.linears.push_back(&shared_->gate);
  return all;
}

// Each of a token's choices stores its gate and up. The copy of its input and its activation are computed again.
MixerMemory Experts::memory(const Adapter& adapter, int64_t ranks) const {
  const int64_t gate_and_up = 2 * intermediate_ / ranks;
  MixerMemory memory{.stored = router_.width() + router_.adapter_values(adapter, ranks) + chosen_ * gate_and_up,
                     .working = chosen_ * (2 * gate_and_up + 3 * hidden_)};
  for (const Linear* linear : {&experts_[0].in(), &experts_[0].out()}) {
    const LowRank* stacked = linear->stack ? adapter.low_rank(linear->stack->name) : nullptr;
    if (stacked == nullptr) continue;
    memory.stored += chosen_ * stacked->a.size(0) / std::ssize(experts_);
    memory.working_for_batch =
        std::max(memory.working_for_batch, 2 * stacked->b.numel());  // B and its gradient, transposed.
  }
  if (shared_) memory.stored += shared_->expert.memory(adapter, ranks).stored + hidden_;
  return memory;
}

// With a shared expert, this returns three terms side by side: the other experts', the shared one's, and its gate's
// logit. `finish` needs each of their sums.
Tensor Experts::partial(const MixerCall& call, const ops::Activation& x) const {
  const Pass& pass = call.pass;
  const Tensor logits = router_(pass, x, &call.overlap.in).value;
  const auto changes = [this](const Adapter& adapter) {
    return std::ranges::any_of(experts_, [&](const Mlp& expert) { return expert.is_changed_by(adapter); });
  };
  const auto mix_rows = [&](const Adapter& adapter, ops::Range rows) {
    return mix(pass, adapter, rows_of(x, rows), rows_of(logits, rows));
  };
  const ops::Activation routed = pass.by_adapter(changes, mix_rows);
  if (!shared_) return routed.value;
  const Mlp& expert = shared_->expert;
  const Tensor shared = expert.out().partial(pass, expert.activate(pass, expert.in()(pass, x, &call.overlap.in)));
  const Tensor logit = shared_->gate(pass, x, &call.overlap.in).value / router_.parts[0].partition.ranks;
  return pass.backend.side_by_side({routed, shared, logit}).value;
}

ops::Activation Experts::finish(const Pass& pass, const Tensor& sum) const {
  if (!shared_) return sum;
  const std::vector<Tensor> terms = sum.split_with_sizes({hidden_, sum.size(1) - hidden_ - 1, 1}, 1);
  const ops::Activation shared = shared_->expert.finish(pass, terms[1].contiguous());
  return pass.backend.add(terms[0], pass.backend.scale_rows(shared, terms[2].to(at::kFloat).sigmoid()).value);
}

// Runs one linear layer of all the experts, on rows that are sorted by expert.
Tensor Experts::product(const Pass& pass, const Adapter& adapter, Layer layer, const ops::Activation& x,
                        const std::vector<int64_t>& rows) const {
  ops::GroupedLinear grouped{rows};
  // Decoding has kernels of its own for few rows. An adapter from before transformers 5 has an update for each expert.
  bool one_by_one = pass.is_decoding();
  for (size_t index = 0; index < experts_.size() && !one_by_one; ++index) {
    std::vector<ops::Weight>& weights = grouped.weights.emplace_back();
    for (const Projection& part : (experts_[index].*layer)().parts) {
      one_by_one |= part.is_changed_by(adapter);
      weights.push_back(part.weight);
    }
  }
  if (one_by_one) {
    const std::vector<Tensor> inputs = x.value.split_with_sizes(rows);
    std::vector<Tensor> outputs;
    for (size_t index = 0; index < experts_.size(); ++index) {
      if (rows[index] > 0)
        outputs.push_back((experts_[index].*layer)()(pass.over(adapter, rows[index]), inputs[index]).value);
    }
    return at::cat(outputs);
  }
  const std::optional<ExpertStack>& stack = (experts_[0].*layer)().stack;
  if (const LowRank* stacked = stack ? adapter.low_rank(stack->name) : nullptr) {
    grouped.a = stacked->a;
    grouped.b = stacked->b;
    grouped.scale = stacked->scale;
  }
  return pass.backend.grouped_linear(x, grouped);
}

Tensor Experts::mix(const Pass& pass, const Adapter& adapter, const ops::Activation& x,
                    const Tensor& router_logits) const {
  if (x.value.size(0) == 0) return x.value;
  Routing* routing = pass.batch.routing;
  Tensor probabilities = router_logits.softmax(1, at::kFloat);
  if (routing != nullptr && routing->gradient.defined()) {
    probabilities = ops::differentiable(probabilities, {probabilities}, [added = routing->gradient](const Tensor& d) {
      return std::vector{d + added};
    });
  }
  const auto [top, choices] = probabilities.topk(chosen_, 1);
  const Tensor weights = (normalizes_ ? top / top.sum(1, true) : top).view({-1, 1});
  const Tensor counts = choices.flatten().bincount({}, std::ssize(experts_));
  if (routing != nullptr && !routing->gradient.defined()) {
    routing->choices += counts;
    routing->probabilities += probabilities.sum(0);
  }

  // The (token, choice) pairs are sorted by expert, so that each expert takes one run of rows.
  const Tensor order = choices.flatten().argsort(/*stable=*/true, 0);
  const ops::Dispatch dispatch{order.floor_divide(chosen_), order.argsort().view({-1, chosen_})};
  const Tensor on_host = counts.cpu();
  const std::vector<int64_t> rows(on_host.data_ptr<int64_t>(), on_host.data_ptr<int64_t>() + experts_.size());
  const ops::Backend& backend = pass.backend;
  const Tensor wide = product(pass, adapter, &Mlp::in, backend.dispatch(x, dispatch), rows);
  const ops::Activation activated = experts_[0].activate(pass, wide);
  const Tensor factors = weights.index_select(0, order);
  const auto last_layer = [&](const ops::Activation& input) { return product(pass, adapter, &Mlp::out, input, rows); };
  const auto has_bias = [&](const Mlp& expert) { return expert.out().parts[0].under(adapter).total_bias().defined(); };
  if (std::ranges::any_of(experts_, has_bias))
    return backend.combine(backend.scale_rows(last_layer(activated), factors).value, dispatch);
  // Without a bias the last layer is linear, so the router's weights can apply to its input, which needn't be stored.
  return backend.combine(last_layer(backend.scale_rows(activated, factors)), dispatch);
}

}  // namespace graft::model
