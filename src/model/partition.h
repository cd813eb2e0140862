// How tensors are sharded among the ranks of a tensor-parallel group.
#pragma once

#include "ops/tensor.h"
#include "parallel/group.h"

namespace graft::model {

// How one tensor is sharded.
struct Split {
  int64_t axis = -1;  // With no axis, every rank has the whole tensor.
  // Sizes along the axis. Each section is sharded by itself, as Q, K and V are when one tensor holds all three.
  std::vector<int64_t> sections;
  bool partial_gradient = false;  // The tensor is whole, but each rank computes only one term of its gradient.

  // Returns a copy of this rank's shard, or `whole` itself if the tensor isn't sharded.
  Tensor shard_of(const Tensor& whole, const parallel::Group& group) const;
  // Returns the whole tensor. All ranks must call it.
  Tensor gather(const Tensor& shard, const parallel::Group& group) const;
  std::vector<int64_t> whole_shape(const Tensor& shard) const;
};

// The index at which the shard of `rank` starts, in a section of this size.
inline int64_t shard_begin(int64_t section, int64_t rank, int64_t ranks) { return section * rank / ranks; }

// How a module is sharded, from which the Split of each of its tensors follows. A mixer states the kind and the
// sections when it loads the module. They take effect once `shard` has set the ranks.
struct Partition {
  enum class Kind {
    kWhole,      // Every rank does the same work with it.
    kColumn,     // Megatron's column-parallel: it is sharded by output, and its input's gradient is all-reduced.
    kRow,        // Row-parallel: it is sharded by input, and its output is all-reduced.
    kReplicated  // It is whole, but its output feeds only this rank's shard of what follows, as a router's does.
  };

  Kind kind = Kind::kWhole;
  std::vector<int64_t> sections;
  int64_t rank = 0;
  int64_t ranks = 1;

  bool is_sharded() const { return ranks > 1 && (kind == Kind::kColumn || kind == Kind::kRow); }
  // The index, in the whole input, of this rank's first input.
  int64_t first_input() const { return kind == Kind::kRow ? shard_begin(sections[0], rank, ranks) : 0; }

  Split of_weight(bool transposed) const {
    return is_sharded() ? Split{(kind == Kind::kColumn) == transposed ? 1 : 0, sections} : replicated();
  }
  // These two are for LoRA's factors.
  Split of_a() const { return is_sharded() && kind == Kind::kRow ? Split{1, sections} : replicated(); }
  Split of_b() const { return is_sharded() && kind == Kind::kColumn ? Split{0, sections} : replicated(); }
  // A bias, a gain or DoRA's magnitudes. In a row-parallel module these apply after the all-reduce.
  Split of_vector() const { return kind == Kind::kRow ? Split() : of_b(); }

 private:
  Split replicated() const { return {.partial_gradient = ranks > 1 && kind != Kind::kWhole}; }
};

}  // namespace graft::model
