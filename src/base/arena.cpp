#include "base/arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <utility>

#include "base/system.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace graft {
namespace {

// AddressSanitizer can't see a block's bounds unless it is told them, and there is a gap before the next block.
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kGap = 256;
void mark_usable(std::byte* block, size_t usable, size_t bytes) {
  __asan_unpoison_memory_region(block, usable);
  __asan_poison_memory_region(block + usable, bytes - usable);
}
#else
constexpr size_t kGap = 0;
void mark_usable(std::byte*, size_t, size_t) {}
#endif

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = 2 << 20;
constexpr size_t kRegionBytes = size_t{8} << 30;  // Address space only: a page is resident once it is touched.

size_t rounded(size_t bytes) { return (std::max<size_t>(bytes + kGap, 1) + kCacheLine - 1) / kCacheLine * kCacheLine; }

std::byte* reserve(size_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return address == MAP_FAILED ? nullptr : static_cast<std::byte*>(address);
}

}  // namespace

Arena::~Arena() {
  for (const Region& region : regions_) munmap(region.begin, region.bytes);
}

void* Arena::allocate(size_t bytes) {
  const size_t usable = std::exchange(bytes, rounded(bytes));
  const std::lock_guard lock(mutex_);
  auto block = std::ranges::find_if(free_, [&](const auto& entry) { return entry.second >= bytes; });
  if (block == free_.end()) {
    // Under a limit on address space, a region leaves most of it to the rest of the program.
    const size_t share = address_space_left().value_or(INT64_MAX) / 16 / kHugePage * kHugePage;
    size_t size = std::max(bytes, std::min(kRegionBytes, share));
    std::byte* begin = reserve(size);
    while (begin == nullptr && size / 2 >= bytes) begin = reserve(size /= 2);  // Address space may be limited.
    if (begin == nullptr) throw std::bad_alloc();
    madvise(begin, size, MADV_HUGEPAGE);
    regions_.push_back({begin, size});
    block = free_.emplace(begin, size).first;
  }
  const auto [begin, size] = *block;
  free_.erase(block);
  if (size > bytes) free_.emplace(begin + bytes, size - bytes);
  mark_usable(begin, usable, bytes);
  return begin;
}

void Arena::free(void* block, size_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto merge_with_next = [&](auto entry) {
    const auto next = std::next(entry);
    if (next == free_.end() || entry->first + entry->second != next->first) return;
    entry->second += next->second;
    free_.erase(next);
  };
  mark_usable(static_cast<std::byte*>(block), 0, rounded(bytes));
  const auto entry = free_.emplace(static_cast<std::byte*>(block), rounded(bytes)).first;
  merge_with_next(entry);
  if (entry != free_.begin()) merge_with_next(std::prev(entry));
}

}  // namespace graft
