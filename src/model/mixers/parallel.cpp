#include "model/mixers/parallel.h"

#include <numeric>

namespace graft::model {

Modules ParallelMixers::modules() {
  Modules all;
  for (Branch& branch : branches_) {
    all.append(branch.mixer->modules());
    if (branch.norm) all.norms.push_back(&*branch.norm);
    if (branch.output_norm) all.norms.push_back(&*branch.output_norm);
  }
  return all;
}

MixerTraits ParallelMixers::traits() const {
  const MixerTraits a = branches_[0].mixer->traits(), b = branches_[1].mixer->traits();
  return {.mixes_tokens = a.mixes_tokens || b.mixes_tokens,
          .reads_shared_tokens = a.reads_shared_tokens && b.reads_shared_tokens,
          .cached_values = a.cached_values + b.cached_values,
          .state_values = a.state_values + b.state_values,
          .heads = std::gcd(a.heads, b.heads)};
}

MixerMemory ParallelMixers::memory(const Adapter& adapter, int64_t ranks) const {
  MixerMemory total;
  for (const Branch& branch : branches_) {
    const MixerMemory own = branch.mixer->memory(adapter, ranks);
    total.stored += own.stored + (branch.output_norm ? branch.output_norm->norm.gain.numel() : 0);
    total.working = std::max(total.working, own.working);
    total.working_for_batch = std::max(total.working_for_batch, own.working_for_batch);
  }
  return total;
}

Tensor ParallelMixers::partial(const MixerCall& call, const ops::Activation& x) const {
  const Pass& pass = call.pass;
  const MixerCall own_call{pass, call.stage_name, call.cache, call.states, no_overlap_};
  std::vector<ops::Activation> terms;
  for (const Branch& branch : branches_) {
    const ops::Activation input = multiplied(branch.norm ? (*branch.norm)(pass, x.value) : x, branch.multipliers.input);
    terms.emplace_back(branch.mixer->partial(own_call, input));
  }
  TORCH_INTERNAL_ASSERT(terms[0].value.size(1) == pass.config.hidden);
  return pass.backend.side_by_side(terms).value;
}

ops::Activation ParallelMixers::finish(const Pass& pass, const Tensor& sum) const {
  std::vector<Tensor> terms = sum.split_with_sizes({pass.config.hidden, sum.size(1) - pass.config.hidden}, 1);
  for (size_t i = 0; i < terms.size(); ++i) {
    const Branch& branch = branches_[i];
    ops::Activation result = branch.mixer->finish(pass, terms[i].contiguous());
    if (branch.output_norm) result = (*branch.output_norm)(pass, result.value);
    terms[i] = multiplied(result, branch.multipliers.output).value;
  }
  return pass.backend.add(terms[0], terms[1]);
}

}  // namespace graft::model
