#include "model/sharding.h"

#include <fmt/ranges.h>

#include "base/log.h"
#include "formats/safetensors.h"
#include "model/loading.h"

namespace graft::model {
namespace {

using kernels::kNf4Block;
using Side = Cut::Side;

// One module may hold all the `sections`.
void cut_outputs(Linear& linear, const std::vector<int64_t>& sections) {
  for (Projection& part : linear.parts)
    part.cut = {Side::kOutputs, linear.parts.size() == 1 ? sections : std::vector{part.weight.out}};
}

Cut by_inputs(int64_t size, const parallel::Group& group) {
  return {Side::kInputs, {size}, part_begin(size, group.rank(), group.size())};
}

void choose_cuts(const Config& config, Stage& stage, const parallel::Group& group) {
  const auto cut_pair = [&](Linear& in, Linear& out, const std::vector<int64_t>& sections) {
    cut_outputs(in, sections);
    out.parts[0].cut = by_inputs(out.parts[0].weight.in, group);
  };
  const kernels::Heads& heads = config.heads;
  const std::vector<int64_t> mlp(config.gated ? 2 : 1, config.intermediate);
  if (stage.kind == Stage::Kind::kAttention) {
    cut_pair(stage.in, stage.out,
             config.qkv_alternate_by_head ? std::vector{heads.packed_width()}
                                          : std::vector{heads.query_width(), heads.key_width(), heads.key_width()});
    if (stage.query_norm && stage.key_norm)
      stage.query_norm->partial_gradient = stage.key_norm->partial_gradient = true;
  } else if (stage.experts.each.empty()) {
    cut_pair(stage.in, stage.out, mlp);
  } else {
    stage.in.parts[0].cut = {Side::kFeeds};
    for (Expert& expert : stage.experts.each) cut_pair(expert.in, expert.out, mlp);
    stage.experts.in_cut = {Side::kOutputs, mlp};
    stage.experts.out_cut = by_inputs(config.intermediate, group);
  }
}

void shard_adapter(std::optional<LowRank>& adapter, const Cut& cut, const parallel::Group& group) {
  if (!adapter) return;
  adapter->a = cut.of_a().part_of(adapter->a, group);
  adapter->b = cut.of_b().part_of(adapter->b, group);
  adapter->bias = cut.of_vector().part_of(adapter->bias, group);
  adapter->magnitude = cut.of_vector().part_of(adapter->magnitude, group);
  adapter->base_squares.reset();
}

// Whether the cut falls between NF4's blocks.
bool keeps_blocks(const Projection& projection, int64_t ranks) {
  return projection.weight.in % (kNf4Block * (projection.cut.side == Side::kInputs ? ranks : 1)) == 0;
}

ops::Weight shard_weight(const Projection& projection, const parallel::Group& group) {
  const ops::Weight& weight = projection.weight;
  const Split split = projection.cut.of_weight(weight.transposed);
  if (split.axis < 0) return weight;
  if (!weight.is_nf4()) return ops::Weight::of(split.part_of(weight.values, group), weight.transposed);
  if (!keeps_blocks(projection, group.size())) return ops::Weight::of(split.part_of(weight.expanded(), group));
  const auto part = [&](const Tensor& flat) {
    const Tensor rows = flat.view({weight.out, -1});
    return (split.axis == 0 ? split : Split{1, {rows.size(1)}}).part_of(rows, group);
  };
  const Tensor codes = part(weight.values);
  return {codes.flatten(), part(weight.scales).flatten(), codes.size(0), 2 * codes.size(1), false, weight.code_values};
}

void cut_stages(Decoder& decoder, const parallel::Group& group) {
  for (Stage& stage : decoder.stages) {
    choose_cuts(decoder.config, stage, group);
    shard_adapter(stage.experts.in_adapter, stage.experts.in_cut, group);
    shard_adapter(stage.experts.out_adapter, stage.experts.out_cut, group);
  }
}

// `ready` is the weight's shard, where there is one already.
void shard_projection(Projection& projection, const parallel::Group& group, const ops::Weight* ready = nullptr) {
  const Tensor whole = projection.weight.values;
  projection.weight = ready != nullptr ? *ready : shard_weight(projection, group);
  if (ready == nullptr && group.size() > 1) formats::release_pages(whole);
  projection.bias = projection.cut.of_vector().part_of(projection.bias, group);
  shard_adapter(projection.adapter, projection.cut, group);
}

// Tables with an adapter or with rows of their own stay whole on every rank.
void shard_vocabulary(Decoder& decoder, const parallel::Group& group) {
  if (!decoder.vocabulary.is_plain(decoder.config)) return;
  auto& [embedding, head, embedding_rows, head_rows] = decoder.vocabulary;
  embedding.cut = by_inputs(decoder.config.vocabulary, group);
  head.cut = {Side::kOutputs, {decoder.config.vocabulary}};
  shard_projection(embedding, group);
  if (decoder.config.tied_head) {
    head.weight = ops::Weight::of(embedding.weight.values);
  } else {
    shard_projection(head, group);
  }
}

}  // namespace

void check_layout(const Config& config, int64_t tensor_ranks, int64_t ranks) {
  if (config.heads.key_value % tensor_ranks == 0) return;
  std::vector<int64_t> sizes, sizes_here;
  for (int64_t size = 1; size <= config.heads.key_value; ++size) {
    if (config.heads.key_value % size != 0) continue;
    sizes.push_back(size);
    if (ranks % size == 0) sizes_here.push_back(size);
  }
  throw InputError(
      "--tensor-parallel-size {} doesn't divide the model's {} key-value heads. The sizes that do: {}; with {} ranks: "
      "{}",
      tensor_ranks, config.heads.key_value, fmt::join(sizes, ", "), ranks, fmt::join(sizes_here, ", "));
}

void shard(Decoder& decoder, const parallel::Group& group, const ops::Backend* quantizer) {
  if (group.size() == 1) {
    if (quantizer != nullptr) quantize(decoder, *quantizer);
    return;
  }
  const std::vector<Projection*> to_quantize = quantizer != nullptr ? quantizable(decoder) : std::vector<Projection*>();
  cut_stages(decoder, group);
  int64_t expanded = 0;
  for (Projection* projection : decoder.projections()) {
    if (quantizer != nullptr && std::ranges::find(to_quantize, projection) != to_quantize.end())
      quantize(*projection, *quantizer);
    const bool was_nf4 = projection->weight.is_nf4();
    shard_projection(*projection, group);
    expanded += was_nf4 && !projection->weight.is_nf4() ? 1 : 0;
  }
  if (expanded > 0) {
    log::warn(
        "this layout cuts through the NF4 blocks of {} weights. They keep their NF4 values, but are held in fp32, "
        "beyond the memory plan",
        expanded);
  }
  shard_vocabulary(decoder, group);
  decoder.config.heads.query /= group.size();
  decoder.config.heads.key_value /= group.size();
}

void shard_beside(Decoder& adapted, Decoder& base, const parallel::Group& group) {
  const auto is_own = [&](const Projection* each) { return adapted.overlaid.contains(each->name + ".weight"); };
  const auto share = [&](const std::vector<Projection*>& own, const std::vector<Projection*>& shards) {
    for (size_t i = 0; i < own.size(); ++i)
      shard_projection(*own[i], group, is_own(own[i]) ? nullptr : &shards[i]->weight);
  };
  if (group.size() > 1) cut_stages(adapted, group);
  share(adapted.projections(), base.projections());
  adapted.config.heads = base.config.heads;
  if (!base.vocabulary.is_sharded()) {
    share(adapted.tables(), base.tables());
  } else if (adapted.vocabulary.is_plain(adapted.config) && std::ranges::none_of(adapted.tables(), is_own)) {
    adapted.vocabulary = base.vocabulary;
  } else {
    shard_vocabulary(adapted, group);
  }
}

}  // namespace graft::model
