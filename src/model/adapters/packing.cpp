#include "model/adapters/packing.h"

namespace graft::model {
namespace {

using kernels::Patch;
using kernels::Range;

class Packer {
 public:
  explicit Packer(Adapter& adapter) : adapter_(adapter) {}

  void pack(const Linear& linear) {
    const std::vector<AdaptedProjection> parts = linear.under(adapter_);
    PackedUpdates::OfLinear packed{std::vector<Patch>(parts.size())};
    int64_t column = 0;
    for (size_t i = 0; i < parts.size(); ++i) {
      Patch& patch = packed.patches[i];
      patch.outputs = {std::exchange(column, column + parts[i].weight.out), parts[i].weight.out};
      const std::optional<LowRank>& low_rank = parts[i].low_rank;
      if (!low_rank) continue;
      patch.rank = {packed.rank, low_rank->a.size(0)};
      packed.rank = patch.rank.end();
      patch.shrunk = own_range(patch.rank, linear.parts[i].partition, Partition::Kind::kColumn);
      patch.a = append(low_rank->a.narrow(0, patch.shrunk.first - patch.rank.first, patch.shrunk.count));
    }
    for (size_t i = 0; i < parts.size(); ++i) {
      Patch& patch = packed.patches[i];
      pack_second_half(linear.parts[i], parts[i], patch);
      packed.rescales |= patch.gain >= 0 || patch.bias >= 0;
    }
    if (packed.rank > 0 || packed.rescales) adapter_.packed.linears[linear.parts[0].name] = std::move(packed);
  }

  Tensor values() const { return values_.empty() ? Tensor() : at::cat(values_); }

 private:
  // Returns the tensor's offset in the packed values, or -1 if it is empty.
  int64_t append(const Tensor& tensor) {
    if (tensor.numel() == 0) return -1;
    values_.push_back(tensor.reshape(-1));
    return std::exchange(size_, size_ + tensor.numel());
  }

  // Under S-LoRA's scheme, a projection of this kind computes only its rank's part of `whole`.
  Range own_range(Range whole, const Partition& partition, Partition::Kind kind) const {
    if (!adapter_.packed.fully_sharded || partition.kind != kind) return whole;
    const int64_t begin = shard_begin(whole.count, partition.rank, partition.ranks);
    return {whole.first + begin, shard_begin(whole.count, partition.rank + 1, partition.ranks) - begin};
  }

  // Packs B, DoRA's gain and the bias, and removes them and A from the adapter.
  void pack_second_half(const Projection& base, const AdaptedProjection& adapted, Patch& patch) {
    const std::optional<LowRank>& low_rank = adapted.low_rank;
    if (low_rank) {
      patch.expanded = own_range(patch.outputs, base.partition, Partition::Kind::kRow);
      const Tensor b = low_rank->b.narrow(0, patch.expanded.first - patch.outputs.first, patch.expanded.count);
      patch.b = append(b.t().contiguous() * low_rank->scale);
      if (low_rank->dora) patch.gain = append(low_rank->gain());
    }
    // Every row gets the base's bias afterwards, so the patch holds the difference.
    const bool replaces_bias = adapter_.replacements.erase(base.name + ".bias") > 0;
    if (replaces_bias || (low_rank && low_rank->bias.defined()))
      patch.bias = append(base.bias.defined() ? adapted.total_bias() - base.bias : adapted.total_bias());
    adapter_.low_ranks.erase(base.name);
  }

  Adapter& adapter_;
  std::vector<Tensor> values_;
  int64_t size_ = 0;
};

}  // namespace

void pack_for_serving(Adapter& adapter, const Decoder& decoder, bool fully_sharded) {
  adapter.packed.fully_sharded = fully_sharded;
  adapter.joined_factors.clear();
  Packer packer(adapter);
  for (const Stage& stage : decoder.stages) {
    for (const Linear* linear : stage.mixer.linears()) {
      if (!linear->stack && !linear->is_absorbed) packer.pack(*linear);
    }
  }
  adapter.packed.values = packer.values();
}

}  // namespace graft::model
