#include "kernels/cpu/gemm/amx.h"

#ifdef __x86_64__
#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <vector>

namespace graft::kernels::cpu {
namespace {

// The AMX instructions, in assembly because GCC's intrinsics don't tell the compiler which memory a tile load reads.
// Strides are in words.
struct MatrixUnit {
  static void configure(const TileShapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }
  static void release() { asm volatile("tilerelease"); }
  template <int Tile>
  static void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
  }
  template <int Tile>
  static void load(const float* words, int64_t stride) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(words), "r"(stride), "i"(Tile) : "memory");
  }
  template <int Tile>
  static void store(float* words, int64_t stride) {  // NOLINT(readability-non-const-parameter): the assembly writes.
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(words), "r"(stride), "i"(Tile) : "memory");
  }
  template <int C, int A, int B>
  static void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
  }
};

// Linux kills a process that uses the tile registers without first asking permission.
bool request_tile_registers() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  constexpr int kTileData = 18;               // The registers' number among the XSAVE components.
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// Multiplies small integers, which are exact in bf16 and whose sums are exact in fp32, and checks the result.
bool trial_product_is_exact(int64_t rows) {
  constexpr int64_t kWords = 35, kColumns = 48, kPanel = 32;
  const auto of_a = [](int64_t i, int64_t k) { return static_cast<float>((3 * i + 5 * k) % 17 - 8); };
  const auto of_b = [](int64_t k, int64_t j) { return static_cast<float>((7 * k + 2 * j) % 13 - 6); };
  const auto word_of = [](float even, float odd) {
    return std::bit_cast<float>(std::bit_cast<uint32_t>(even) >> 16 | std::bit_cast<uint32_t>(odd));
  };
  std::vector<float> a(rows * kWords), b(2 * kWords * kPanel), c(rows * kColumns);
  for (int64_t k = 0; k < kWords; ++k) {
    for (int64_t i = 0; i < rows; ++i) a[i * kWords + k] = word_of(of_a(i, 2 * k), of_a(i, 2 * k + 1));
    for (int64_t j = 0; j < kColumns; ++j)
      b[(j / kPanel * kWords + k) * kPanel + j % kPanel] = word_of(of_b(2 * k, j), of_b(2 * k + 1, j));
  }
  multiply_on_amx(
      {{a.data(), rows, kWords, kWords}, b.data(), kWords * kPanel, kPanel, {c.data(), rows, kColumns, kColumns}});
  for (int64_t at = 0; at < rows * kColumns; ++at) {
    for (int64_t k = 0; k < 2 * kWords; ++k) c[at] -= of_a(at / kColumns, k) * of_b(k, at % kColumns);
  }
  return std::ranges::all_of(c, [](float error) { return error == 0; });
}

}  // namespace

bool has_amx() {
  // Between them, the two trials take every path of AmxMultiplier.
  static const bool usable = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("amx-bf16") &&
                             request_tile_registers() && trial_product_is_exact(53) && trial_product_is_exact(9);
  return usable;
}

// This is compiled for AVX-512, which every processor with AMX has, so that scaling and adding to C are vectorised.
[[gnu::target("avx512f"), gnu::flatten]] void multiply_on_amx(const AmxProduct& product) {
  MatrixUnit unit;
  AmxMultiplier(unit).multiply(product);
}

}  // namespace graft::kernels::cpu
#else
bool graft::kernels::cpu::has_amx() { return false; }
#endif
