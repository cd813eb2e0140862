// Times the product with a frozen weight on one thread, for tuning the kernels. As in a real model, the weights are
// many times the size of the caches.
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
      weights.data(), state.range(5) == 1 ? Format::kNF4 : Format::kBF16, forward ? width : depth, columns, columns, 0,
      scales.data()};
  const auto arithmetic = static_cast<Arithmetic>(state.range(4));
  std::vector<Arena::Buffer<float>> rooms;
  std::vector<Prepared> prepared;
  for (Stored each = weight;
       state.range(5) == 2 && arithmetic != Arithmetic::kFp32 && each.offset + depth * width <= kWeightValues;
       each.offset += depth * width) {
    rooms.push_back(arena.make<float>(prepared_size(depth, width, arithmetic)));
    prepared.push_back(prepare(context, each, forward, arithmetic, rooms.back().get()));
  }
  for ([[maybe_unused]] auto turn : state) {
    weight.offset = (weight.offset + depth * width) % (kWeightValues / (depth * width) * depth * width);
    const Term term{.a = {x.get(), tokens, depth, depth},
                    .b = weight,
                    .transpose_b = forward,
                    .arithmetic = arithmetic,
                    .prepared = prepared.empty() ? Prepared() : prepared[weight.offset / (depth * width)]};
    multiply(context, Product{{y.get(), tokens, width, width}, {term}});
  }
  state.counters["FLOP/s"] = {2.0 * static_cast<double>(tokens * depth * width),
                              benchmark::Counter::kIsIterationInvariantRate};
}

// The values 0, 1 and 2 mean fp32, int16 and int8 for `arithmetic`, and bf16, NF4 and prepared for `weights`.
BENCHMARK(frozen_product)
    ->ArgNames({"tokens", "depth", "width", "forward", "arithmetic", "weights"})
    ->ArgsProduct({{6, 480}, {576, 2048}, {1536}, {1, 0}, {0, 1, 2}, {0, 1, 2}})
    ->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace graft::kernels::cpu

BENCHMARK_MAIN();
