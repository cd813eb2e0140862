#include "model/weights/sharding.h"

#include <fmt/ranges.h>

#include <numeric>

#include "base/spelling.h"
#include "formats/weights_file.h"
#include "model/adapters/sites.h"

namespace graft::model {
namespace {

// Whether the shards' boundaries fall between NF4's blocks.
bool keeps_blocks(const Projection& projection) {
  const Partition& partition = projection.partition;
  const int64_t shards_of_a_row = partition.kind == Partition::Kind::kRow ? partition.ranks : 1;
  return projection.weight.in % (kernels::kNf4Block * shards_of_a_row) == 0;
}

// Encoded rows can be sharded whole, or between their blocks.
ops::Weight encoded_shard(const ops::Weight& weight, const Split& split, const parallel::Group& group) {
  const kernels::RowEncoding& encoding = *weight.encoding;
  const int64_t columns = weight.stored_columns();
  const bool has_one_scale = encoding.kind == kernels::RowEncoding::Kind::kFp8 && weight.scales.size(1) == 1;
  const bool cuts_blocks = columns % (group.size() * (has_one_scale ? 1 : encoding.block_values)) != 0;
  if (split.axis == 1 && (cuts_blocks || split.sections.size() > 1 || !encoding.stored_runs.empty()))
    return ops::Weight::of(split.shard_of(weight.dense(), group), weight.transposed);
  const auto shard_of = [&](const Tensor& rows) {
    return !rows.defined() ? rows : (split.axis == 0 ? split : Split{1, {rows.size(1)}}).shard_of(rows, group);
  };
  ops::Weight shard = weight;
  shard.values = shard_of(weight.values);
  if (split.axis == 0 || !has_one_scale) shard.scales = shard_of(weight.scales);
  (weight.transposed ? shard.in : shard.out) = shard.values.size(0);
  (weight.transposed ? shard.out : shard.in) = split.axis == 0 ? columns : columns / group.size();
  return shard;
}

ops::Weight weight_shard(const Projection& projection, const parallel::Group& group) {
  const ops::Weight& weight = projection.weight;
  const Split split = projection.partition.of_weight(weight.transposed);
  if (weight.encoding) return encoded_shard(weight, split, group);
  if (!weight.is_nf4()) return ops::Weight::of(split.shard_of(weight.values, group), weight.transposed);
  if (!keeps_blocks(projection)) return ops::Weight::of(split.shard_of(weight.expanded(), group));
  const auto shard_of_flat = [&](const Tensor& flat) {
    const Tensor rows = flat.view({weight.out, -1});
    return (split.axis == 0 ? split : Split{1, {rows.size(1)}}).shard_of(rows, group);
  };
  const Tensor codes = shard_of_flat(weight.values);
  const Tensor scales = shard_of_flat(weight.scales);
  return {codes.flatten(), scales.flatten(), codes.size(0), 2 * codes.size(1), false, weight.code_values};
}

void shard_low_rank(LowRank& low_rank, const Partition& partition, const parallel::Group& group) {
  low_rank.a = partition.of_a().shard_of(low_rank.a, group);
  low_rank.b = partition.of_b().shard_of(low_rank.b, group);
  low_rank.bias = partition.of_vector().shard_of(low_rank.bias, group);
  low_rank.magnitude = partition.of_vector().shard_of(low_rank.magnitude, group);
  low_rank.base_squares.reset();
}

}  // namespace

void check_layout(const Decoder& decoder, int64_t tensor_ranks, int64_t ranks) {
  if (tensor_ranks == 1) return;
  int64_t heads = 0;  // The greatest common divisor of the mixers' heads.
  for (const Stage& stage : decoder.stages) {
    heads = std::gcd(heads, stage.mixer->traits().heads);
    // Without a row-parallel layer, every rank would add the mixer's whole output to the all-reduce.
    const auto is_row_parallel = [](const Linear* linear) { return linear->partition().kind == Partition::Kind::kRow; };
    if (stage.mixer->traits().has_output && std::ranges::none_of(stage.mixer.linears(), is_row_parallel)) {
      throw InputError("{}: the layer after {} can't be sharded; use data parallelism alone",
                       spell("tensor-parallel-size", tensor_ranks), stage.name);
    }
  }
  if (heads % tensor_ranks == 0) return;
  std::vector<int64_t> sizes, sizes_here;
  for (int64_t size = 1; size <= heads; ++size) {
    if (heads % size != 0) continue;
    sizes.push_back(size);
    if (ranks % size == 0) sizes_here.push_back(size);
  }
  throw InputError("{} doesn't divide the model's {} key-value heads{}. The sizes that do: {}; with {} ranks: {}",
                   spell("tensor-parallel-size", tensor_ranks), heads, decoder.config.mamba ? " and Mamba groups" : "",
                   fmt::join(sizes, ", "), ranks, fmt::join(sizes_here, ", "));
}

void assign_ranks(Decoder& decoder, const Adapter& adapter, const parallel::Group& group) {
  const auto assign = [&](Partition& partition) {
    partition.rank = group.rank();
    partition.ranks = group.size();
  };
  for (Projection* projection : decoder.projections()) assign(projection->partition);
  for (BareParameter* bare : decoder.bare_parameters()) assign(bare->partition);
  for (Stage& stage : decoder.stages) {
    for (NormLayer* norm : stage.mixer->modules().norms) assign(norm->partition);
  }
  Vocabulary& vocabulary = decoder.vocabulary;
  if (!vocabulary.can_be_sharded(adapter)) return;
  const std::vector<int64_t> tokens = {decoder.vocabulary_size(adapter)};
  vocabulary.embedding.partition = {Partition::Kind::kRow, tokens, group.rank(), group.size()};
  vocabulary.head.partition = {Partition::Kind::kColumn, tokens, group.rank(), group.size()};
}

void shard_weight(Projection& projection, const parallel::Group& group) {
  const Tensor whole = projection.weight.values;
  if (!projection.partition.is_sharded() || !whole.defined()) return;
  projection.weight = weight_shard(projection, group);
  formats::release_pages(whole);
}

void shard(Adapter& adapter, const Decoder& decoder, const parallel::Group& group) {
  if (group.size() == 1) return;
  for (const Site& site : sites_of(decoder, adapter)) {
    if (site.is_stack() && adapter.low_ranks.contains(site.key))
      shard_low_rank(adapter.low_ranks.at(site.key), site.partition, group);
  }
  for (const Stage& stage : decoder.stages) {
    for (const NormLayer* norm : stage.mixer.norms()) {
      if (const auto gain = adapter.replacements.find(norm->name + ".weight"); gain != adapter.replacements.end())
        gain->second.value = norm->partition.of_vector().shard_of(gain->second.value, group);
    }
  }
  std::vector<const Projection*> sharded = decoder.projections();
  if (decoder.vocabulary.is_sharded(adapter)) std::ranges::copy(decoder.tables(), std::back_inserter(sharded));
  for (const Projection* projection : sharded) {
    const Partition& partition = projection->partition;
    if (const auto low_rank = adapter.low_ranks.find(projection->name); low_rank != adapter.low_ranks.end())
      shard_low_rank(low_rank->second, partition, group);
    if (const auto weight = adapter.replacements.find(projection->name + ".weight");
        weight != adapter.replacements.end()) {
      const Tensor whole = weight->second.value;
      weight->second.value = partition.of_weight(weight->second.transposed).shard_of(whole, group);
      formats::release_pages(whole);
    }
    if (const auto bias = adapter.replacements.find(projection->name + ".bias"); bias != adapter.replacements.end())
      bias->second.value = partition.of_vector().shard_of(bias->second.value, group);
  }
}

}  // namespace graft::model
