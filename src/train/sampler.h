#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "base/random.h"
#include "kernels/types.h"

namespace graft::train {

// 0 ... count - 1 in an order that `key` decides, the same with every standard library.
inline std::vector<int64_t> permutation(int64_t count, uint64_t key) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[derive(key, i) % (i + 1)]);
  return order;
}

// Which rows each step takes: every row once an epoch, with a short last step.
class EpochSampler {
 public:
  EpochSampler(int64_t rows, int64_t batch_size, bool shuffle, uint64_t key)
      : rows_(rows), batch_size_(batch_size), shuffle_(shuffle), key_(key) {}

  int64_t steps_per_epoch() const { return kernels::ceil_div(rows_, batch_size_); }

  std::vector<int64_t> rows_of(int64_t step) {  // From 1.
    if (const int64_t epoch = (step - 1) / steps_per_epoch(); epoch != epoch_) {
      epoch_ = epoch;
      order_ = permutation(rows_, derive(key_, epoch));
      if (!shuffle_) std::ranges::sort(order_);
    }
    const int64_t first = (step - 1) % steps_per_epoch() * batch_size_;
    return {order_.begin() + first, order_.begin() + std::min(rows_, first + batch_size_)};
  }

 private:
  int64_t rows_;
  int64_t batch_size_;
  bool shuffle_;
  uint64_t key_;
  int64_t epoch_ = -1;
  std::vector<int64_t> order_;
};

}  // namespace graft::train
