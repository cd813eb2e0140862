#include "model/stage.h"

#include "ops/autograd.h"

namespace graft::model {
namespace {

bool is_last(const Stage& stage, const Pass& pass) {
  return stage.kind == Stage::Kind::kMlp && stage.block == pass.config.blocks - 1;
}

Tensor noise_for(const Stage& stage, const Pass& pass) {
  return pass.batch.noise.defined() ? stage.select(pass, pass.batch.noise) : Tensor();
}

// Plays the batch's part in a shared prefix, which may replace `qkv`. Returns the keys and values that it borrows.
Tensor share_prefix(const SharedPrefix& prefix, int64_t block, int64_t query_width, Tensor& qkv) {
  const auto prefix_of = [length = prefix.length, query_width](const Tensor& packed) {
    return packed.slice(0, 0, length).slice(1, query_width);
  };
  switch (prefix.role) {
    case SharedPrefix::Role::kPublish:  // A block that is recomputed has published already.
      if (block == std::ssize(*prefix.keys_values))
        prefix.keys_values->push_back(prefix_of(data_of(qkv)).clone().requires_grad_());
      break;
    case SharedPrefix::Role::kBorrow:
      return prefix.keys_values->at(block);
    case SharedPrefix::Role::kSettle:
      qkv = ops::differentiable(
          qkv, {qkv}, [prefix_of, owed = prefix.keys_values->at(block).grad()](const Tensor& d_qkv) {
            prefix_of(d_qkv).add_(owed);  // In place: attention made this gradient, for this node alone.
            return std::vector{d_qkv};
          });
      break;
    case SharedPrefix::Role::kNone:
      break;
  }
  return {};
}

Tensor attend(const Stage& stage, const Pass& pass, Tensor qkv) {
  const Config& config = pass.config;
  const Batch& batch = pass.batch;
  const int64_t window = config.windows[stage.block];
  if (config.qkv_alternate_by_head)
    qkv = qkv.unflatten(1, {-1, 3, config.heads.size}).transpose(1, 2).flatten(1).contiguous();
  if (stage.query_norm && stage.key_norm)
    qkv = pass.backend.head_norm(qkv, config.heads, stage.query_norm->in_use(), stage.key_norm->in_use());
  if (config.rope)
    qkv = pass.backend.rope(qkv, config.heads, window > 0 && config.window_rope ? pass.window_turns : pass.turns);
  Tensor earlier = share_prefix(batch.prefix, stage.block, config.heads.query_width(), qkv);
  if (!batch.cache.empty()) {
    earlier = batch.cache[stage.block];
    earlier.index_copy_(0, batch.cache_rows, qkv.slice(1, config.heads.query_width()));
  }
  const double depth = config.attention_scale_falls_with_depth ? static_cast<double>(stage.block + 1) : 1;
  ops::Dropout dropout = dropout_at(stage.norm.name + ".attention", config.dropout.attention, batch.noise);
  dropout.site += static_cast<uint32_t>(pass.group.rank() * config.heads.query);  // Each head has the next site.
  return pass.backend.attention(
      qkv, {config.heads, batch.segments, config.attention_scale / depth, dropout, window, config.score_cap}, earlier);
}

}  // namespace

Tensor Stage::select(const Pass& pass, const Tensor& x) const {
  return is_last(*this, pass) && pass.batch.routing == nullptr ? x.index_select(0, pass.batch.outputs) : x;
}

ops::Activation Stage::enter(const Pass& pass, const Tensor& selected) const { return norm(pass.backend, selected); }

Tensor Stage::partial(const Pass& pass, const ops::Activation& entered, const StageOverlap& overlap) const {
  const Tensor noise = noise_for(*this, pass);
  const ops::Activation wide = in.finish(pass.backend, in.partial(pass.backend, entered, noise, &overlap.in));
  if (!experts.each.empty()) return experts.mix(pass.config, pass.backend, entered, wide.value, pass.batch.routing);
  const ops::Activation mixed = kind == Kind::kAttention
                                    ? attend(*this, pass, wide.value)
                                    : pass.backend.activate(wide, pass.config.nonlinearity, pass.config.gated);
  return out.partial(pass.backend, mixed, noise, &overlap.out);
}

Tensor Stage::finish(const Pass& pass, const Tensor& selected, const Tensor& sum) const {
  const ops::Dropout dropout = dropout_at(norm.name + ".hidden", pass.config.dropout.hidden, noise_for(*this, pass));
  ops::Activation branch = out.finish(pass.backend, sum);
  if (output_norm) branch = (*output_norm)(pass.backend, branch.value);
  Tensor change = pass.backend.dropout(branch, dropout).value;
  if (pass.config.residual_scale != 1) change = change * pass.config.residual_scale;
  const Tensor x = pass.backend.add(selected, change);
  // Balancing counts every token, so the choice had to wait.
  return is_last(*this, pass) && pass.batch.routing != nullptr ? x.index_select(0, pass.batch.outputs) : x;
}

std::vector<Projection*> Stage::projections() {
  std::vector<Projection*> all;
  const auto add = [&](Linear& first, Linear& second) {
    for (Linear* linear : {&first, &second}) {
      for (Projection& part : linear->parts) all.push_back(&part);
    }
  };
  add(in, out);
  for (Expert& expert : experts.each) add(expert.in, expert.out);
  return all;
}

}  // namespace graft::model
