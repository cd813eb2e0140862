// The schedule is as uneven as a GPU's could be, so that a missing barrier gives a wrong result. A lane runs until it
// must wait, a warp reaches the block's barrier before the next warp starts, and every other block runs in reverse
// order.
#include "kernels/cuda/emulator.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <limits>
#include <span>
#include <stdexcept>
#include <vector>

namespace graft::kernels::cuda {
namespace {

constexpr int kLanes = 32;
constexpr size_t kStackBytes = 64 * 1024 + 64;  // The extra cache line puts the stacks' tops in different cache sets.
constexpr size_t kMostSharedBytes = 48 * 1024;
constexpr int64_t kMostBlocksY = 65535;

// Fibers switch with __builtin_setjmp and __builtin_longjmp, which save only three words, because swapcontext makes a
// system call each time. The functions are `noipa`, or callers would keep values in registers that a switch clobbers.
using JumpBuffer = std::array<void*, 5>;

[[gnu::noipa, noreturn]] void resume(JumpBuffer& to) { __builtin_longjmp(to.data(), 1); }

[[gnu::noipa]] void switch_to(JumpBuffer& to, JumpBuffer& from) {
  if (__builtin_setjmp(from.data()) == 0) resume(to);
}

[[gnu::noipa]] void enter(const ucontext_t& to, JumpBuffer& from) {
  if (__builtin_setjmp(from.data()) == 0) setcontext(&to);
}

}  // namespace

class Emulator::Block {
 public:
  enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

  struct Fiber {
    JumpBuffer jump_buffer{};
    State state = State::kDone;
    uint64_t bits = 0;
    int lane_mask = 0;
  };

  Block() {
    const auto address = reinterpret_cast<uint64_t>(this);
    for (int thread = 0; thread < kMostThreads; ++thread) {
      ucontext_t context;
      getcontext(&context);
      context.uc_stack = {.ss_sp = &stacks_[thread * kStackBytes], .ss_size = kStackBytes};
      context.uc_link = nullptr;
      makecontext(&context, reinterpret_cast<void (*)()>(serve), 2, static_cast<uint32_t>(address >> 32),
                  static_cast<uint32_t>(address));
      place_.thread = thread;
      enter(context, scheduler_);
    }
  }

  void run(const Launch& launch, int64_t x, int y) {
    std::vector<std::byte> shared(launch.shared_bytes, std::byte{0xff});
    launch_ = &launch;
    place_ = {0, x, y, shared.data()};
    reversed_ = !reversed_;
    const std::span fibers(fibers_.data(), launch.threads);
    do {
      for (Fiber& fiber : fibers) fiber.state = State::kReady;
      for (int warp = 0; warp < launch.threads / kLanes; ++warp) run_warp(in_turn(warp, launch.threads / kLanes));
    } while (all_are(State::kAtBarrier, fibers, "only some of a block's threads reached a barrier"));
  }

  Fiber& current() { return fibers_[place_.thread]; }

  void wait(State state) {
    current().state = state;
    switch_to(scheduler_, current().jump_buffer);
  }

 private:
  [[noreturn]] static void serve(uint32_t high, uint32_t low) {
    auto& block = *reinterpret_cast<Block*>(uint64_t{high} << 32 | low);  // NOLINT(performance-no-int-to-ptr)
    while (true) {
      block.wait(State::kDone);
      block.launch_->body(block.launch_->closure, Place(block.place_));
    }
  }

  static bool all_are(State state, std::span<const Fiber> fibers, const char* if_only_some) {
    const auto count = std::ranges::count(fibers, state, &Fiber::state);
    if (count != 0 && count != std::ssize(fibers)) throw std::logic_error(if_only_some);
    return count != 0;
  }

  int in_turn(int turn, int count) const { return reversed_ ? count - 1 - turn : turn; }

  void run_warp(int warp) {
    const std::span lanes(&fibers_[warp * kLanes], kLanes);
    while (true) {
      for (int lane = 0; lane < kLanes; ++lane) {
        place_.thread = warp * kLanes + in_turn(lane, kLanes);
        switch_to(current().jump_buffer, scheduler_);
      }
      if (!all_are(State::kAtShuffle, lanes, "only some of a warp's lanes reached a shuffle")) return;
      std::array<uint64_t, kLanes> offered{};
      std::ranges::transform(lanes, offered.begin(), &Fiber::bits);
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane].bits = offered.at(lane ^ lanes[lane].lane_mask);
    }
  }

  std::unique_ptr<std::byte[]> stacks_ = std::make_unique_for_overwrite<std::byte[]>(kMostThreads * kStackBytes);
  std::array<Fiber, kMostThreads> fibers_;
  JumpBuffer scheduler_{};
  const Launch* launch_ = nullptr;
  Place place_;
  bool reversed_ = false;
};

Emulator::Emulator() = default;
Emulator::~Emulator() = default;

void Emulator::run(const Launch& launch) {
  if (launch.blocks_x < 1 || launch.blocks_x > std::numeric_limits<int32_t>::max() || launch.blocks_y < 1 ||
      launch.blocks_y > kMostBlocksY || launch.threads < 1 || launch.threads > kMostThreads ||
      launch.threads % kLanes != 0 || launch.shared_bytes > kMostSharedBytes)
    throw std::logic_error("a launch's grid, block or shared memory is out of range");
  const std::scoped_lock lock(mutex_);
  if (!block_) block_ = std::make_unique<Block>();
  try {
    for (int y = 0; y < launch.blocks_y; ++y) {
      for (int64_t x = 0; x < launch.blocks_x; ++x) block_->run(launch, x, y);
    }
  } catch (...) {
    block_.reset();  // Discard the fibers, which are stuck in the middle of the body.
    throw;
  }
}

void Emulator::barrier() { block_->wait(Block::State::kAtBarrier); }

uint64_t Emulator::exchange(uint64_t bits, int lane_mask) {
  Block::Fiber& fiber = block_->current();
  fiber.bits = bits;
  fiber.lane_mask = lane_mask;
  block_->wait(Block::State::kAtShuffle);
  return fiber.bits;
}

}  // namespace graft::kernels::cuda
