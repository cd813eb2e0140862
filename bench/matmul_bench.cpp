// The frozen-weight product on one thread, for tuning. The weights are many times the size of the caches, as in a
// model.
#include <benchmark/benchmark.h>

#include <bit>
#include <vector>

#include "base/random.h"
#include "kernels/cpu/matmul.h"

namespace graft::kernels::cpu {
namespace {

void frozen_product(benchmark::State& state) {
  constexpr int64_t kWeightValues = int64_t{64} << 20;
  const int64_t tokens = state.range(0);
  const int64_t depth = state.range(1);
  const int64_t width = state.range(2);
  const bool forward = state.range(3) != 0;
  Arena arena;
  const Context context{1,
                        [](int64_t count, const auto& task) {
                          for (int64_t i = 0; i < count; ++i) task(i);
                        },
                        &arena};

  std::vector<uint16_t> weights(kWeightValues);
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = std::bit_cast<uint32_t>(uniform(mix64(i)) - 0.5F) >> 16;
  const std::vector<float> scales(kWeightValues / kNf4Block, 1);
  const auto x = arena.make<float>(tokens * depth);
  const auto y = arena.make<float>(tokens * width);
  for (int64_t i = 0; i < tokens * depth; ++i) x[i] = uniform(mix64(i));

  const int64_t columns = forward ? depth : width;
  Stored weight{
      weights.data(), state.range(5) != 0 ? Format::kNF4 : Format::kBF16, forward ? width : depth, columns, columns, 0,
      scales.data()};
  for ([[maybe_unused]] auto turn : state) {
    weight.offset = (weight.offset + depth * width) % (kWeightValues / (depth * width) * depth * width);
    const Term term{
        .a = {x.get(), tokens, depth, depth}, .b = weight, .transpose_b = forward, .int16 = state.range(4) != 0};
    multiply(context, Product{{y.get(), tokens, width, width}, {term}});
  }
  state.counters["FLOP/s"] = {2.0 * static_cast<double>(tokens * depth * width),
                              benchmark::Counter::kIsIterationInvariantRate};
}

BENCHMARK(frozen_product)
    ->ArgNames({"tokens", "depth", "width", "forward", "int16", "nf4"})
    ->ArgsProduct({{6, 480}, {576, 1536}, {1536}, {1, 0}, {0, 1}, {0, 1}})
    ->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace graft::kernels::cpu

BENCHMARK_MAIN();
