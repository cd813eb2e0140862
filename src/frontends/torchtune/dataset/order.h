#pragma once

#include <numeric>
#include <random>

#include "frontends/torchtune/config/recipe.h"

namespace graft::torchtune {

// Chooses each step's samples: the ones that torchtune's samplers and data loaders give to all its ranks together.
class SampleOrder {
 public:
  SampleOrder(const Recipe& recipe, int64_t samples, int64_t data_ranks) : samples_(samples), shuffle_(recipe.shuffle) {
    // The sampler pads an epoch to a multiple of the ranks, from its start; the loader drops a short batch.
    const int64_t batches = (samples + data_ranks - 1) / data_ranks / recipe.batch_size;
    const int64_t limit = recipe.max_steps_per_epoch.value_or(batches + 1);
    steps_ = std::min(batches / recipe.accumulation, limit);
    if (steps_ == 0) return;
    step_samples_ = recipe.accumulation * recipe.batch_size * data_ranks;
    if (steps_ < limit) left_over_ = batches % recipe.accumulation * recipe.batch_size * data_ranks;
  }

  int64_t steps_per_epoch() const { return steps_; }

  std::vector<int64_t> samples_of(int64_t step) {  // Steps count from 1.
    const int64_t epoch = (step - 1) / steps_;
    const int64_t index = (step - 1) % steps_;
    std::vector<int64_t> chosen;
    // Batches that didn't fill an epoch's last step leave their gradient to the next epoch's first.
    if (epoch > 0 && index == 0) take(epoch - 1, steps_ * step_samples_, left_over_, chosen);
    take(epoch, index * step_samples_, step_samples_, chosen);
    return chosen;
  }

 private:
  void take(int64_t epoch, int64_t first, int64_t count, std::vector<int64_t>& chosen) {
    if (std::exchange(epoch_, epoch) != epoch) {
      order_.resize(samples_);
      std::iota(order_.begin(), order_.end(), 0);
      std::mt19937 random(epoch);  // This is torch.randperm, seeded with the epoch and not the config's seed.
      for (int64_t i = 0; shuffle_ && i + 1 < samples_; ++i)
        std::swap(order_[i], order_[i + random() % (samples_ - i)]);
    }
    for (int64_t i = first; i < first + count; ++i) chosen.push_back(order_[i % samples_]);
  }

  int64_t samples_;
  bool shuffle_;
  int64_t steps_ = 0;
  int64_t step_samples_ = 0;
  int64_t left_over_ = 0;
  int64_t epoch_ = -1;
  std::vector<int64_t> order_;
};

}  // namespace graft::torchtune
