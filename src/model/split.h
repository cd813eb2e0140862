// How tensors are cut between the ranks of a tensor-parallel group.
#pragma once

#include "ops/tensor.h"
#include "parallel/group.h"

namespace graft::model {

struct Split {
  int64_t axis = -1;              // Without one, every rank has the whole tensor.
  std::vector<int64_t> sections;  // Sizes along the axis, each cut by itself: Q, K and V, or gate and up.
  bool partial_gradient = false;  // The tensor is whole, but each rank has only a term of its gradient.

  Tensor part_of(const Tensor& whole, const parallel::Group& group) const;  // A copy, unless it is all of it.
  Tensor whole_of(const Tensor& part, const parallel::Group& group) const;  // All ranks must call it.
  std::vector<int64_t> whole_shape(const Tensor& part) const;
};

// Where the part that `rank` has of a section starts.
inline int64_t part_begin(int64_t section, int64_t rank, int64_t ranks) { return section * rank / ranks; }

// How a linear map is cut, and so each of its tensors.
struct Cut {
  enum class Side {
    kNone,
    kOutputs,  // Megatron's column-parallel: the input is whole, and its gradient is summed.
    kInputs,   // Row-parallel: the outputs are summed.
    kFeeds     // It is whole, but only a rank's own part of what follows sees its output. A router.
  };

  Side side = Side::kNone;
  std::vector<int64_t> sections;
  int64_t first_input = 0;  // Of this rank's.

  Split of_weight(bool transposed) const {
    if (side == Side::kNone || side == Side::kFeeds) return {.partial_gradient = side == Side::kFeeds};
    return {(side == Side::kOutputs) == transposed ? 1 : 0, sections};
  }
  Split of_a() const { return side == Side::kInputs ? Split{1, sections} : whole_factor(); }
  Split of_b() const { return side == Side::kOutputs ? Split{0, sections} : whole_factor(); }
  // Biases and DoRA's magnitudes, which follow any sum.
  Split of_vector() const { return side == Side::kInputs ? Split() : of_b(); }

 private:
  Split whole_factor() const { return {.partial_gradient = side != Side::kNone}; }
};

}  // namespace graft::model
