// Times the product with a frozen weight on one thread, for tuning the kernels. As in a real model, the weights are
// many times the size of the caches.
#include <benchmark/benchmark.h>

#include <bit>
#include <vector>

#include "base/random.h"
#include "kernels/cpu/matmul.h"

namespace graft::kernels::cpu {
namespace {

enum class WeightForm { kBf16, kNf4, kPrepared };

void frozen_product(benchmark::State& state) {
  constexpr int64_t kWeightValues = int64_t{64} << 20;
  const int64_t tokens = state.range(0);
  const int64_t depth = state.range(1);
  const int64_t width = state.range(2);
  const bool forward = state.range(3) != 0;
  const auto form = static_cast<WeightForm>(state.range(5));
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

  const int64_t matrix_values = depth * width;
  const int64_t matrices = kWeightValues / matrix_values;
  const int64_t columns = forward ? depth : width;
  const Format format = form == WeightForm::kNf4 ? Format::kNF4 : Format::kBF16;
  Stored weight{weights.data(), format, forward ? width : depth, columns, columns, 0, scales.data()};
  const auto arithmetic = static_cast<Arithmetic>(state.range(4));
  const bool is_prepared = form == WeightForm::kPrepared && arithmetic != Arithmetic::kFp32;
  std::vector<Arena::Buffer<float>> rooms;
  std::vector<Prepared> prepared;
  for (Stored each = weight; is_prepared && each.offset + matrix_values <= kWeightValues;
       each.offset += matrix_values) {
    rooms.push_back(arena.make<float>(prepared_size(depth, width, arithmetic)));
    prepared.push_back(prepare(context, each, forward, arithmetic, rooms.back().get()));
  }
  for ([[maybe_unused]] auto turn : state) {
    // Each iteration takes the next matrix, so that it comes from memory and not from a cache.
    weight.offset = (weight.offset + matrix_values) % (matrices * matrix_values);
    const Term term{.a = {x.get(), tokens, depth, depth},
                    .b = weight,
                    .transpose_b = forward,
                    .arithmetic = arithmetic,
                    .prepared = prepared.empty() ? Prepared() : prepared[weight.offset / matrix_values]};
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
