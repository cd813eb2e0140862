#include "model/split.h"

namespace graft::model {
namespace {

std::vector<Tensor> own_views(const Split& split, const Tensor& whole, const parallel::Group& group) {
  std::vector<Tensor> views;
  for (const Tensor& section : whole.split_with_sizes(split.sections, split.axis)) {
    const int64_t size = section.size(split.axis);
    views.push_back(section.slice(split.axis, part_begin(size, group.rank(), group.size()),
                                  part_begin(size, group.rank() + 1, group.size())));
  }
  return views;
}

}  // namespace

Tensor Split::part_of(const Tensor& whole, const parallel::Group& group) const {
  return axis < 0 || !whole.defined() ? whole : at::cat(own_views(*this, data_of(whole), group), axis).contiguous();
}

// As a sum of zeros and one value, which is exact and takes parts of unequal sizes.
Tensor Split::whole_of(const Tensor& part, const parallel::Group& group) const {
  if (axis < 0) return data_of(part);
  Tensor whole = at::zeros(whole_shape(part), data_of(part).options());
  int64_t offset = 0;
  for (const Tensor& view : own_views(*this, whole, group)) {
    view.copy_(data_of(part).narrow(axis, offset, view.size(axis)));
    offset += view.size(axis);
  }
  group.all_reduce(whole);
  return whole;
}

std::vector<int64_t> Split::whole_shape(const Tensor& part) const {
  std::vector<int64_t> shape = part.sizes().vec();
  if (axis >= 0) shape[axis] = c10::sum_integers(sections);
  return shape;
}

}  // namespace graft::model
