#include "model/mixers/experts.h"

#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>

namespace graft::model {

Experts::Experts(BlockLoader& block, const MixtureConfig& mixture)
    : chosen_(mixture.chosen), hidden_(block.config().hidden), router_(block, mixture) {
  if (!mixture.input_norm.empty())
    input_norm_ = block.replicated_norm(mixture.input_norm, hidden_, block.config().norm);
  for (int64_t index = 0; index < mixture.experts; ++index) {
    MlpConfig own = mixture.expert;
    const std::string prefix = fmt::format("{}.{}.", mixture.experts_name, index);
    for (std::string& name : own.in) name.insert(0, prefix);
    own.out.insert(0, prefix);
    const std::vector<Linear*> linears = experts_.emplace_back(block, own).modules().linears;
    linears[0]->stack = {block.path_of(mixture.stacks.in), index, mixture.experts};
    linears[1]->stack = {block.path_of(mixture.stacks.out), index, mixture.experts};
  }
  if (mixture.shared) shared_.emplace(block, *mixture.shared);
  if (!mixture.shared_gate.empty()) shared_gate_ = block.replicated(mixture.shared_gate, hidden_, 1);
}

Modules Experts::modules() {
  Modules all = router_.modules();
  for (Mlp& expert : experts_) all.append(expert.modules());
  if (input_norm_) all.norms.push_back(&*input_norm_);
  if (shared_) all.append(shared_->modules());
  if (shared_gate_) all.linears.push_back(&*shared_gate_);
  return all;
}

// Each of a token's choices stores its gate and up. The copy of its input and its activation are computed again.
MixerMemory Experts::memory(const Adapter& adapter, int64_t ranks) const {
  const int64_t gate_and_up = experts_[0].in().width() / ranks;
  const Linear& router = router_.linear();
  MixerMemory memory{.stored = router.width() + router.adapter_values(adapter, ranks) + chosen_ * gate_and_up,
                     .working = chosen_ * (2 * gate_and_up + 3 * hidden_)};
  for (const Linear* linear : {&experts_[0].in(), &experts_[0].out()}) {
    const LowRank* stacked = linear->stack ? adapter.low_rank(linear->stack->name) : nullptr;
    if (stacked == nullptr) continue;
    memory.stored += chosen_ * stacked->a.size(0) / std::ssize(experts_);
    memory.working_for_batch =
        std::max(memory.working_for_batch, 2 * stacked->b.numel());  // B and its gradient, transposed.
  }
  if (shared_) memory.stored += shared_->memory(adapter, ranks).stored + (shared_gate_ ? hidden_ : 0);
  return memory;
}

// With a shared expert, this returns the terms side by side: the other experts', the shared one's, and its gate's logit
// if it has a gate. `finish` needs each of their sums.
Tensor Experts::partial(const MixerCall& call, const ops::Activation& x) const {
  const Pass& pass = call.pass;
  const Router::Choices choices = router_(call, x);
  const ops::Activation input = input_norm_ ? (*input_norm_)(pass, x.value) : x;
  const auto changes = [this](const Adapter& adapter) {
    return std::ranges::any_of(experts_, [&](const Mlp& expert) { return expert.is_changed_by(adapter); });
  };
  const auto mix_rows = [&](const Adapter& adapter, ops::Range rows) {
    return mix(pass, adapter, rows_of(input, rows), {rows_of(choices.experts, rows), rows_of(choices.weights, rows)});
  };
  const ops::Activation routed = pass.by_adapter(changes, mix_rows);
  if (!shared_) return routed.value;
  const ops::Activation activated = shared_->activate(pass, shared_->in()(pass, input, &call.overlap.in));
  std::vector<ops::Activation> terms = {routed, shared_->out().partial(pass, activated)};
  if (shared_gate_)
    terms.emplace_back((*shared_gate_)(pass, input, &call.overlap.in).value / shared_gate_->parts[0].partition.ranks);
  return pass.backend.side_by_side(terms).value;
}

ops::Activation Experts::finish(const Pass& pass, const Tensor& sum) const {
  if (!shared_) return sum;
  const int64_t gates = shared_gate_ ? 1 : 0;
  const std::vector<Tensor> terms = sum.split_with_sizes({hidden_, sum.size(1) - hidden_ - gates, gates}, 1);
  ops::Activation shared = shared_->finish(pass, terms[1].contiguous());
  if (shared_gate_) shared = pass.backend.scale_rows(shared, terms[2].to(at::kFloat).sigmoid());
  return pass.backend.add(terms[0], shared.value);
}

// Runs one linear layer of all the experts, without its biases, on rows that are sorted by expert.
Tensor Experts::product(const Pass& pass, const Adapter& adapter, Layer layer, const ops::Activation& x,
                        const Tensor& ends) const {
  ops::GroupedLinear grouped{ends};
  // A CPU decodes with kernels of its own for few rows, and a GPU should convert only the weights of experts that have
  // rows. An adapter from before transformers 5 has an update for each expert.
  const bool needs_conversion = (experts_[0].*layer)().parts[0].weight.values.dtype() != x.value.dtype();
  bool one_by_one = pass.is_decoding() && (x.value.is_cpu() || needs_conversion);
  for (size_t index = 0; index < experts_.size() && !one_by_one; ++index) {
    std::vector<ops::Weight>& weights = grouped.weights.emplace_back();
    for (const Projection& part : (experts_[index].*layer)().parts) {
      one_by_one |= part.is_changed_by(adapter);
      weights.push_back(part.weight);
    }
  }
  if (one_by_one) {
    const std::vector<int64_t> rows = grouped.rows();
    const std::vector<Tensor> inputs = x.value.split_with_sizes(rows);
    std::vector<Tensor> outputs;
    for (size_t index = 0; index < experts_.size(); ++index) {
      if (rows[index] == 0) continue;
      const Linear& linear = (experts_[index].*layer)();
      const Tensor y = linear.partial(pass.over(adapter, rows[index]), inputs[index]);
      const Tensor gain = linear.gain_under(adapter);
      outputs.push_back(gain.defined() ? pass.backend.scale_shift(y, gain, {}).value : y);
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

// Returns [experts, the layer's width], or an undefined tensor if no expert has a bias.
Tensor Experts::stacked_biases(const Adapter& adapter, Layer layer) const {
  std::vector<Tensor> biases(experts_.size());
  std::ranges::transform(experts_, biases.begin(),
                         [&](const Mlp& each) { return (each.*layer)().bias_under(adapter); });
  const auto present = std::ranges::find_if(biases, &Tensor::defined);
  if (present == biases.end()) return {};
  std::ranges::replace_if(biases, std::not_fn(&Tensor::defined), present->new_zeros(present->sizes()));
  return at::stack(biases);
}

Tensor Experts::mix(const Pass& pass, const Adapter& adapter, const ops::Activation& x,
                    const Router::Choices& choices) const {
  if (x.value.size(0) == 0) return x.value;
  // The (token, choice) pairs are sorted by expert, so that each expert takes one run of rows.
  const auto [experts, order] = choices.experts.flatten().sort(/*stable=*/std::optional(true), 0);
  const ops::Dispatch dispatch{order.floor_divide(chosen_), order.argsort().view({-1, chosen_})};
  const Tensor ends = at::searchsorted(experts, at::arange(std::ssize(experts_), experts.options()), /*out_int32=*/true,
                                       /*right=*/true);

  const ops::Backend& backend = pass.backend;
  Tensor wide = product(pass, adapter, &Mlp::in, backend.dispatch(x, dispatch), ends);
  if (const Tensor biases = stacked_biases(adapter, &Mlp::in); biases.defined())
    wide = backend.add(wide, biases.type_as(wide).index_select(0, experts));
  // The router's weights apply to the last layer's input and to its bias, so that its output needn't be stored.
  const Tensor weights = choices.weights.reshape({-1, 1}).index_select(0, order);
  const ops::Activation weighted = backend.scale_rows(experts_[0].activate(pass, wide), weights);
  Tensor mixed = backend.combine(product(pass, adapter, &Mlp::out, weighted, ends), dispatch);
  const Tensor biases = stacked_biases(adapter, &Mlp::out);
  if (!biases.defined()) return mixed;
  // Each rank adds its share of the biases. Their own gradient isn't all-reduced, so each rank takes the whole of it.
  const Tensor share = biases - data_of(biases) * (1 - 1 / static_cast<double>(experts_[0].ranks()));
  const Tensor by_expert =
      choices.weights.new_zeros({x.value.size(0), biases.size(0)}).scatter(1, choices.experts, choices.weights);
  return backend.add(mixed, by_expert.mm(share).type_as(mixed));
}

}  // namespace graft::model
