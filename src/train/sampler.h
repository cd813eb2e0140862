// Which rows each step takes. Steps count from 1.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "base/random.h"
#include "kernels/types.h"

namespace graft::train {

// Returns 0 ... count - 1 in an order that `key` decides, the same with every standard library.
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

  std::vector<int64_t> rows_of(int64_t step) {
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

// Which rows each step takes when the sources have shares. An epoch has as many rows as the sources together, mixed in
// those shares. Each source goes through all of its rows before it repeats one, across epochs too.
class MixtureSampler {
 public:
  // The sources' rows are numbered one after another. None is empty, and the shares sum to 1.
  MixtureSampler(const std::vector<int64_t>& sizes, const std::vector<double>& shares, int64_t batch_size, bool shuffle,
                 uint64_t key)
      : batch_size_(batch_size), shuffle_(shuffle), key_(key) {
    for (size_t source = 0; source < sizes.size(); ++source) {
      sources_.push_back({.first = rows_, .size = sizes[source], .share = shares[source]});
      rows_ += sizes[source];
    }
  }

  int64_t steps_per_epoch() const { return kernels::ceil_div(rows_, batch_size_); }

  std::vector<int64_t> rows_of(int64_t step) {
    const int64_t first = (step - 1) % steps_per_epoch() * batch_size_;
    const int64_t begin = (step - 1) / steps_per_epoch() * rows_ + first;
    if (begin < drawn_) {
      drawn_ = 0;
      for (Source& source : sources_) source.drawn = 0;
    }
    while (drawn_ < begin) ++next_source().drawn;
    std::vector<int64_t> rows(std::min(batch_size_, rows_ - first));
    for (int64_t& row : rows) row = draw(next_source());
    return rows;
  }

 private:
  struct Source {
    int64_t first = 0;
    int64_t size = 0;
    double share = 0;
    int64_t drawn = 0;
    int64_t pass = -1;  // The pass over the source that `order` is for.
    std::vector<int64_t> order;
  };

  // Returns the source that is furthest behind its share, so that every step has nearly the same mixture.
  Source& next_source() {
    const auto due = static_cast<double>(++drawn_);
    return *std::ranges::max_element(
        sources_, {}, [&](const Source& source) { return source.share * due - static_cast<double>(source.drawn); });
  }

  int64_t draw(Source& source) const {
    const int64_t index = source.drawn++;
    if (!shuffle_) return source.first + index % source.size;
    if (const int64_t pass = index / source.size; pass != source.pass) {
      source.pass = pass;
      source.order = permutation(source.size, derive(derive(key_, source.first), pass));
    }
    return source.first + source.order[index % source.size];
  }

  std::vector<Source> sources_;
  int64_t rows_ = 0;
  int64_t batch_size_;
  bool shuffle_;
  uint64_t key_;
  int64_t drawn_ = 0;
};

}  // namespace graft::train
