// Runs a CUDA grid on the host. Each thread of a block is a fiber, so barriers and shuffles mean what they do on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

namespace graft::kernels::cuda {

class Emulator {
 public:
  static constexpr int kMostThreads = 256;

  struct Place {
    int thread = 0;
    int64_t block_x = 0;
    int block_y = 0;
    void* shared = nullptr;  // Starts with all bits set, so that a float that is read before it is written is NaN.
  };

  struct Launch {
    int64_t blocks_x = 1;
    int64_t blocks_y = 1;
    int threads = 0;
    size_t shared_bytes = 0;
    void (*body)(const void* closure, const Place&) = nullptr;
    const void* closure = nullptr;
  };

  Emulator();
  ~Emulator();

  // Throws for a launch that a GPU would refuse, and for threads that don't all reach a barrier or a shuffle.
  void run(const Launch& launch);

  // A kernel's body calls these two, which stand for __syncthreads and __shfl_xor_sync.
  void barrier();
  uint64_t exchange(uint64_t bits, int lane_mask);  // Swaps values with the lane (this lane ^ lane_mask).

 private:
  class Block;

  std::mutex mutex_;
  std::unique_ptr<Block> block_;
};

}  // namespace graft::kernels::cuda
