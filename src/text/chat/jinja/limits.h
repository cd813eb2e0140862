// Templates come with downloaded models and can't be trusted, so their time, memory and stack are bounded.
// docs/limits.md lists these limits.
#pragma once

#include <cstddef>
#include <cstdint>

namespace graft::jinja {

constexpr size_t kMaxSourceBytes = size_t{1} << 20;
constexpr size_t kMaxTextBytes = size_t{64} << 20;  // For the output, and for each intermediate string.
constexpr size_t kMaxItems = 1'000'000;             // In one list.
constexpr size_t kMaxRange = 100'000;               // The limit of Jinja's own sandbox.
// The nesting of blocks and expressions in the source, and of lists and dicts in a value.
constexpr int kMaxNesting = 200;
// The nesting of blocks and expressions at run time, including through macro calls.
constexpr int kMaxCallDepth = 1'000;
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
// Endless loops end quickly, so that a slow input shows work that isn't charged to the budget.
constexpr int64_t kMaxSteps = 100'000;
#else
constexpr int64_t kMaxSteps = 50'000'000;
#endif

constexpr size_t kBytesPerStep = 16;  // Copying or comparing this many bytes costs one step.
constexpr size_t kStepsPerItem = 8;   // The cost of making or reading one item of a list.

// The work that one rendering may still do, in steps. Bytes and list items cost steps too, so the budget also bounds
// allocation.
class Budget {
 public:
  void spend(size_t steps) {
    left_ -= static_cast<int64_t>(steps);
    if (left_ < 0) overspent();
  }
  void spend_on_bytes(size_t bytes) { spend(bytes / kBytesPerStep); }
  void spend_on_items(size_t items) { spend(items * kStepsPerItem); }

 private:
  [[noreturn]] static void overspent();

  int64_t left_ = kMaxSteps;
};

// Counts one level of recursion for as long as it lives.
class DepthGuard {
 public:
  DepthGuard(int& depth, int limit) : depth_(depth) {
    if (depth_ >= limit) too_deep(limit);
    ++depth_;
  }
  DepthGuard(const DepthGuard&) = delete;
  DepthGuard& operator=(const DepthGuard&) = delete;
  ~DepthGuard() { --depth_; }

  [[noreturn]] static void too_deep(int limit);

 private:
  int& depth_;
};

void check_text_size(size_t bytes);
void check_item_count(size_t items);

}  // namespace graft::jinja
