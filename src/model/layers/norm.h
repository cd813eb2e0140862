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
};

}  // namespace graft::model
