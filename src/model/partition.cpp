#include "model/partition.h"

namespace graft::model {
namespace {

std::vector<Tensor> own_views(const Split& split, const Tensor& whole, const parallel::Group& group) {
  std::vector<Tensor> views;
  for (const Tensor& section : whole.split_with_sizes(split.sections, split.axis)) {
    const int64_t size = section.size(split.axis);
    views.push_back(section.slice(split.axis, shard_begin(size, group.rank(), group.size()),
                                  shard_begin(size, group.rank() + 1, group.size())));
  }
  return views;
}

}  // namespace

Tensor Split::shard_of(const Tensor& whole, const parallel::Group& group) const {
  return axis < 0 || !whole.defined() ? whole : at::cat(own_views(*this, data_of(whole), group), axis).contiguous();
}

// Each rank all-reduces its shard with zeros around it. That is exact, and unlike an all-gather it takes shards of
// unequal sizes.
Tensor Split::gather(const Tensor& shard, const parallel::Group& group) const {
  if (axis < 0) return data_of(shard);
  Tensor whole = at::zeros(whole_shape(shard), data_of(shard).options());
  int64_t offset = 0;
  for (const Tensor& view : own_views(*this, whole, group)) {
    view.copy_(data_of(shard).narrow(axis, offset, view.size(axis)));
    offset += view.size(axis);
  }
  group.all_reduce(whole);
  return whole;
}

std::vector<int64_t> Split::whole_shape(const Tensor& shard) const {
  std::vector<int64_t> shape = shard.sizes().vec();
  if (axis >= 0) shape[axis] = c10::sum_integers(sections);
  return shape;
}

}  // namespace graft::model
