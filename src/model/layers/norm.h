// RMSNorm and LayerNorm, under any mix of adapters.
#pragma once

#include "model/layers/pass.h"
#include "model/partition.h"

namespace graft::model {

struct NormLayer {
  std::string name;
  ops::Norm norm;
  bool counts_from_one = false;  // See NormStyle.
  Partition partition;

  bool is_changed_by(const Adapter& adapter) const;
  ops::Norm under(const Adapter& adapter) const;
  // The norm that all the rows of a pass use, or nothing if their adapters differ in it.
  std::optional<ops::Norm> common_to(const Pass& pass) const;
  ops::Activation operator()(const Pass& pass, const Tensor& x) const;
  // For rows that hold several heads of the norm's size. Each head is normalised by itself.
  ops::Activation by_head(const Pass& pass, const Tensor& x) const;
  // For rows as wide as the gain. Each group of `size` values is normalised by itself.
  ops::Activation by_group(const Pass& pass, const Tensor& x, int64_t size) const;
  // For rows that the ranks each have a shard of, as they have of the gain. The whole row is normalised.
  ops::Activation across_shards(const Pass& pass, const Tensor& x) const;

 private:
  ops::Activation with_gain(const Pass& pass, const ops::Activation& unit) const;
};

// An RMSNorm with the model's epsilon and a gain of 1.
ops::Norm norm_without_gain(const Pass& pass, int64_t size);

}  // namespace graft::model
