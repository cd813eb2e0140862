// Counter-based randomness: a value is a hash of what it is for, so it never depends on the order of the work.
#pragma once

#include <cstdint>
#include <string_view>

namespace graft {

// SplitMix64's finaliser.
constexpr uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Derives an independent key from `key`, for the item with the number `counter`.
constexpr uint64_t derive(uint64_t key, uint64_t counter) {
  return mix64(mix64(key) + 0x9e3779b97f4a7c15 * (counter + 1));
}

constexpr uint64_t derive(uint64_t key, std::string_view name) {
  for (const char letter : name) key = derive(key, static_cast<uint8_t>(letter));
  return key;
}

constexpr float uniform(uint64_t key) { return static_cast<float>(key >> 40) * 0x1p-24F; }  // [0, 1)

// Dropout hashes in 32 bits, which every vector unit can multiply. Both multipliers are below 2^31, so the reference
// implementation can do the same in ATen's int64 without overflow.
inline constexpr uint32_t kMixFirst = 0x21f0aaad;
inline constexpr uint32_t kMixSecond = 0x735a2d97;

constexpr uint32_t mix32(uint32_t x) {
  x = (x ^ (x >> 16)) * kMixFirst;
  x = (x ^ (x >> 15)) * kMixSecond;
  return x ^ (x >> 15);
}

// Element i under a key is dropped when mix32(key ^ i * kMixFirst) is below this.
constexpr uint32_t drop_threshold(float probability) { return static_cast<uint32_t>(probability * 0x1p32); }

}  // namespace graft
