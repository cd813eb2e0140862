#include "base/arena.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "base/random.h"

namespace graft {
namespace {

TEST(Arena, BlocksNeverOverlapAndFreedOnesJoinUp) {
  Arena arena;
  const void* start = arena.make<char>(1).get();
  std::vector<Arena::Buffer<char>> blocks(50);
  std::vector<size_t> sizes(blocks.size());
  for (uint64_t turn = 0; turn < 5000; ++turn) {
    const size_t slot = derive(1, turn) % blocks.size();
    const auto mark = static_cast<char>(slot);
    ASSERT_EQ(std::count(blocks[slot].get(), blocks[slot].get() + sizes[slot], mark), sizes[slot]);
    sizes[slot] = derive(2, turn) % 3000;
    blocks[slot] = arena.make<char>(sizes[slot]);
    std::fill_n(blocks[slot].get(), sizes[slot], mark);
  }
  blocks.clear();
  EXPECT_EQ(static_cast<const void*>(arena.make<char>(1 << 20).get()), start);
}

}  // namespace
}  // namespace graft
