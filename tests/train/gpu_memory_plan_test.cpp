// The memory plan for a GPU, which needs only shapes.
#include "support/files.h"
#include "support/tensors.h"
#include "train/memory/plan.h"
#include "train/small_configs.h"

namespace graft::train {
namespace {

TEST(GpuMemoryPlan, TakesLargeBatchesAndGivesThemUpBeforeRefusing) {
  constexpr int64_t kGiB = 1 << 30;
  Json config = qwen();  // Qwen3 8B, whose weights take 15.3 GiB in bf16.
  config.update({{"vocab_size", 151936},
                 {"hidden_size", 4096},
                 {"intermediate_size", 12288},
                 {"num_hidden_layers", 36},
                 {"num_attention_heads", 32},
                 {"num_key_value_heads", 8},
                 {"head_dim", 128},
                 {"tie_word_embeddings", false}});
  model::Decoder decoder = blank_decoder(config);
  Workload workload{.half_precision = true, .on_gpu = true, .longest_row = 2048, .step_tokens = 16384};

  const MemoryPlan roomy = plan_memory(decoder, {}, workload, 78 * kGiB, {});
  EXPECT_NEAR(static_cast<double>(roomy.frozen_bytes) / kGiB, 15.3, 0.1);
  EXPECT_GE(roomy.micro_batch_tokens, 8192);
  EXPECT_EQ(roomy.recomputed_blocks, 0);
  const MemoryPlan tight = plan_memory(decoder, {}, workload, 22 * kGiB, {});
  EXPECT_LE(tight.peak_bytes(), 22 * kGiB);
  EXPECT_GT(tight.recomputed_blocks, 0);
  EXPECT_THAT([&] { plan_memory(decoder, {}, workload, 12 * kGiB, {}); }, testing::refused_with("--method qlora"));
}

// It prints the figures of the cost model in docs/parallel.md.
TEST(GpuMemoryPlan, FullShardingFitsLlamasOnGpusOf80GB) {
  constexpr int64_t kGiB = 1 << 30;
  const auto plan = [](int64_t hidden, int64_t blocks, bool full, int64_t gpus, bool fully_sharded = true) {
    const model::Decoder decoder = blank_decoder({{"model_type", "llama"},
                                                  {"vocab_size", 128256},
                                                  {"hidden_size", hidden},
                                                  {"intermediate_size", hidden * 7 / 2},
                                                  {"num_hidden_layers", blocks},
                                                  {"num_attention_heads", hidden / 128},
                                                  {"num_key_value_heads", 8}});
    const Workload workload{.full = full,
                            .half_precision = true,
                            .on_gpu = true,
                            .data_ranks = gpus,
                            .fully_sharded = fully_sharded,
                            .longest_row = 2048,
                            .step_tokens = 16384};
    const MemoryPlan planned = plan_memory(decoder, {}, workload, 78 * kGiB, {.micro_batch_tokens = 8192});
    fmt::print("{} blocks, {}, {} GPUs: state {:.1f} GiB, gathered {:.1f}, peak {:.1f}, recomputing {}\n", blocks,
               full ? "full" : "LoRA", gpus, static_cast<double>(planned.frozen_bytes + planned.trained_bytes) / kGiB,
               static_cast<double>(planned.gathered_bytes) / kGiB, static_cast<double>(planned.peak_bytes()) / kGiB,
               planned.recomputed_blocks);
    return static_cast<double>(planned.frozen_bytes + planned.trained_bytes);
  };
  for (const int64_t gpus : {8, 64}) {
    const auto share = static_cast<double>(gpus);
    EXPECT_NEAR(plan(4096, 32, true, gpus) * share / 8.03e9, 16, 0.1);
    EXPECT_NEAR(plan(4096, 32, false, gpus) * share / 8.03e9, 2, 0.1);
    EXPECT_NEAR(plan(8192, 80, false, gpus) * share / 70.55e9, 2, 0.1);
  }
  EXPECT_NEAR(plan(8192, 80, true, 64) * 64 / 70.55e9, 16, 0.1);
  EXPECT_THAT([&] { plan(8192, 80, true, 8); }, testing::refused_with("--method qlora"));
  EXPECT_THAT([&] { plan(4096, 32, true, 8, /*fully_sharded=*/false); }, testing::refused_with("--fully-sharded"));
}

TEST(GpuMemoryPlan, CountsTheScoresOfAttentionThatFlashLacks) {
  const auto activation_bytes = [](const Json& changes) {
    Json config = gpt();
    config.update({{"attn_pdrop", 0}, {"n_positions", 1024}});
    config.update(changes);
    model::Decoder decoder = blank_decoder(config);
    const Workload workload{.half_precision = true, .on_gpu = true, .longest_row = 1024, .step_tokens = 1024};
    return plan_memory(decoder, {}, workload, int64_t{1} << 40, {1024, 0}).activation_bytes;
  };
  constexpr int64_t kScoreBytes = int64_t{2} * 4 * 1024 * 1024 * 4;  // [blocks, heads, row, row] in f32.
  EXPECT_LT(activation_bytes(Json::object()), kScoreBytes);
  EXPECT_GT(activation_bytes({{"n_embd", 48}}), 2 * kScoreBytes);
  EXPECT_GT(activation_bytes({{"attn_pdrop", 0.1}}), 3 * kScoreBytes);

  const model::Decoder with_sinks = blank_decoder(other_mixers().back());
  for (const bool lacks_flash : {false, true}) {
    const Workload workload{.half_precision = true,
                            .on_gpu = true,
                            .gpu_lacks_flash = lacks_flash,
                            .longest_row = 1024,
                            .step_tokens = 1024};
    const int64_t bytes = plan_memory(with_sinks, {}, workload, int64_t{1} << 40, {1024, 0}).activation_bytes;
    EXPECT_EQ(bytes > kScoreBytes, lacks_flash);
  }
}

}  // namespace
}  // namespace graft::train
