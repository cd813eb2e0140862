#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace graft {

// Memory for activations. Freed blocks keep their pages, so after the first step a step takes no page faults, and
// the lowest block that fits is taken, so a forward and backward pass grow and shrink like a stack.
class Arena {
 public:
  struct Deleter {
    Arena* arena = nullptr;
    size_t bytes = 0;
    void operator()(void* block) const { arena->free(block, bytes); }
  };
  template <class T>
  using Buffer = std::unique_ptr<T[], Deleter>;

  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Uninitialised, and aligned to a cache line.
  template <class T>
  Buffer<T> make(size_t count) {
    return Buffer<T>(static_cast<T*>(allocate(count * sizeof(T))), Deleter{this, count * sizeof(T)});
  }
  void* allocate(size_t bytes);
  void free(void* block, size_t bytes);

 private:
  struct Region {
    std::byte* begin;
    size_t bytes;
  };

  std::mutex mutex_;
  std::vector<Region> regions_;
  std::map<std::byte*, size_t> free_;
};

}  // namespace graft
