#include "model/mixed_schedule.h"

#include <ATen/ops/constant_pad_nd.h>

namespace graft::model {
namespace {

using OfStage = Overlay::OfStage;
using Run = MixedSchedule::Run;

Tensor rows_of(const Tensor& x, ops::Range rows) { return x.narrow(0, rows.first, rows.count); }

Tensor base_product(const Pass& pass, const Linear& linear, const Tensor& x) {
  std::vector<const ops::Weight*> weights;
  weights.reserve(linear.parts.size());
  for (const Projection& part : linear.parts) weights.push_back(&part.weight);
  return pass.backend.project(x, weights);
}

// One stage on a mixed batch: the steps of Stage::partial, with the adapters' changes between them.
class MixedStage {
 public:
  MixedStage(const MixedSchedule& schedule, const Pass& pass, std::span<const Run> runs, size_t index)
      : schedule_(schedule), pass_(pass), runs_(runs), index_(index), stage_(schedule.base.stages[index]) {}

  ops::Stream operator()(const ops::Stream& stream) const {
    const Tensor x = stage_.select(pass_, stream.x);
    const Tensor entered = stage_.enter(pass_, x, {stream.normed}).value;
    redo(&OfStage::own_norm, entered, [&](const Stage& own, auto rows) { return own.enter(pass_, rows(x)).value; });

    const Tensor product = partial(&Stage::in, &OfStage::in, &OfStage::own_in, entered);
    rescale(&OfStage::in, product);
    const Tensor sum = inside(entered, stage_.in.finish(pass_.backend, product).value);
    pass_.group.all_reduce(sum);
    rescale(&OfStage::out, sum);

    ops::Stream result = stage_.finish(pass_, x, sum, schedule_.base.stage_after(index_));
    redo(&OfStage::own_output_norm, result.x, [&](const Stage& own, auto rows) {
      result.normed.reset();
      return own.finish(pass_, rows(x), rows(sum)).x;
    });
    return result;
  }

 private:
  ops::Range rows_in(const Run& run) const { return stage_.is_last(pass_) ? run.outputs : run.tokens; }

  // Overwrites the rows of the adapters that have a module of their own here.
  template <class Compute>
  void redo(bool OfStage::* is_own, const Tensor& result, const Compute& compute) const {
    for (const Run& run : runs_) {
      if (!(run.overlay->stages[index_].*is_own) || rows_in(run).count == 0) continue;
      const auto rows = [&](const Tensor& x) { return rows_of(x, rows_in(run)); };
      rows(result).copy_(compute(run.overlay->decoder.stages[index_], rows));
    }
  }

  template <class Wanted>
  std::vector<ops::PatchedRows> patched(Overlay::OfLinear OfStage::* which, const Wanted& wanted) const {
    std::vector<ops::PatchedRows> all;
    for (const Run& run : runs_) {
      const Overlay::OfLinear& linear = run.overlay->stages[index_].*which;
      if (rows_in(run).count > 0 && wanted(linear)) all.push_back({rows_in(run), &run.overlay->values, linear.patches});
    }
    return all;
  }

  Tensor partial(Linear Stage::* linear, Overlay::OfLinear OfStage::* which, bool OfStage::* is_own,
                 const Tensor& x) const {
    Tensor y = base_product(pass_, stage_.*linear, x);
    redo(is_own, y, [&](const Stage& own, auto rows) { return base_product(pass_, own.*linear, rows(x)); });
    int64_t width = 0;
    const auto runs = patched(which, [&](const Overlay::OfLinear& each) {
      width = std::max(width, each.rank);
      return each.rank > 0;
    });
    if (runs.empty()) return y;
    const Tensor u = pass_.backend.shrink(x, runs, width);
    // One sum serves as S-LoRA's gather too, since a rank leaves zeros in the others' columns.
    const Cut::Side side = (stage_.*linear).parts[0].cut.side;
    if (schedule_.fully_sharded && side != Cut::Side::kFeeds) pass_.group.all_reduce(u);
    pass_.backend.expand(u, runs, y);
    return y;
  }

  // After any sum over ranks, so that a bias is added once.
  void rescale(Overlay::OfLinear OfStage::* which, const Tensor& y) const {
    const auto runs = patched(which, [](const Overlay::OfLinear& each) { return each.rescales; });
    if (!runs.empty()) pass_.backend.rescale(runs, y);
  }

  // From the first linear layer's result to this rank's term of the second's.
  Tensor inside(const Tensor& entered, const Tensor& wide) const {
    if (!stage_.experts.each.empty()) {
      const auto mix = [&](const Stage& own, auto rows) {
        return own.experts.mix(pass_.config, pass_.backend, rows(entered), rows(wide), nullptr);
      };
      Tensor sum = mix(stage_, std::identity());
      redo(&OfStage::own_experts, sum, mix);
      return sum;
    }
    const Tensor normed = stage_.norm_heads(pass_, wide).value;
    redo(&OfStage::own_head_norms, normed,
         [&](const Stage& own, auto rows) { return own.norm_heads(pass_, rows(wide)).value; });
    return partial(&Stage::out, &OfStage::out, &OfStage::own_out, stage_.mix(pass_, normed).value);
  }

  const MixedSchedule& schedule_;
  const Pass& pass_;
  std::span<const Run> runs_;
  size_t index_;
  const Stage& stage_;
};

Tensor embed(const Decoder& base, const Pass& pass, std::span<const Run> runs) {
  const auto with = [&](const Decoder& decoder, const Tensor& ids, const Tensor& positions) {
    const Batch batch{.ids = ids, .positions = positions};
    return decoder.embed({decoder.config, pass.backend, pass.group, batch});
  };
  const Batch& batch = pass.batch;
  Tensor x = with(base, batch.ids.clamp_max(base.config.vocabulary - 1), batch.positions);
  for (const auto& [overlay, tokens, outputs] : runs) {
    if (overlay->own_embedding)
      rows_of(x, tokens).copy_(with(overlay->decoder, rows_of(batch.ids, tokens), rows_of(batch.positions, tokens)));
  }
  return x;
}

Tensor with_own_rows(const Decoder& own, const Pass& pass, const Tensor& x, const Tensor& shared) {
  const TokenRows& rows = own.vocabulary.head_rows_in_use(own.config);
  const Tensor product = own.final_norm(pass.backend, x).value.to(at::kFloat).mm(rows.values.t());
  return at::constant_pad_nd(shared, {0, own.config.vocabulary - shared.size(1)})
      .index_copy_(1, rows.ids, own.finish_logits(product).to(shared.scalar_type()));
}

}  // namespace

std::vector<Tensor> MixedSchedule::logits(const Batch& batch, std::span<const Run> runs) const {
  const at::NoGradGuard no_grad;
  const Pass pass = base.begin(backend, group, batch);
  std::vector<Tensor> logits(runs.size());
  ops::Stream stream{embed(base, pass, runs)};
  for (size_t i = 0; i < base.stages.size(); ++i) {
    if (base.stages[i].is_last(pass) && batch.outputs.numel() == 0) return logits;
    stream = MixedStage(*this, pass, runs, i)(stream);
  }

  Tensor shared;
  for (size_t i = 0; i < runs.size(); ++i) {
    const auto& [overlay, tokens, outputs] = runs[i];
    if (outputs.count == 0) continue;
    if (overlay->own_head) {
      logits[i] = overlay->decoder.logits(pass, rows_of(stream.x, outputs));
      continue;
    }
    if (!shared.defined()) shared = base.logits(pass, stream.x);
    logits[i] = rows_of(shared, outputs);
    if (overlay->own_head_rows)
      logits[i] = with_own_rows(overlay->decoder, pass, rows_of(stream.x, outputs), logits[i]);
  }
  return logits;
}

}  // namespace graft::model
