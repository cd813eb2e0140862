// The engine alone, on token ids and the reference implementations.
#include <set>

#include "model/adapters/saving.h"
#include "support/files.h"
#include "support/models.h"
#include "support/tensors.h"
#include "train/loop.h"

namespace graft::train {
namespace {

using data::Example;
using model::Row;
using ::testing::ElementsAre;
using testing::is_close;
using testing::make_example;

constexpr int64_t kBlocks = 2;

class Training : public ::testing::Test {
 protected:
  // DoRA, with a B that isn't zero.
  model::Adapter make_adapter(float dropout = 0) {
    decoder.config.dropout = {dropout, dropout, dropout};
    return testing::random_adapter(decoder, {.rank = 2, .dropout = dropout, .dora = true});
  }

  // The gradient that one step applies, recovered from AdamW's running mean.
  Tensor step_gradient(float dropout, const TrainerSettings& plan, StepReport& report) {
    model::Adapter adapter = make_adapter(dropout);
    Trainer trainer(decoder, adapter, model::trained_parameters(decoder, adapter), backend,
                    parallel::Groups::alone(group), plan);
    report = trainer.step(rows, {.lr = 0}, 0);
    return trainer.optimizer().mean() * 10;
  }

  LoopHooks make_hooks(const Trainer& trainer) {
    return {.rows = [this](int64_t) { return rows; },
            .name_rows = [](int64_t) { return "these rows"; },
            .record = [this](const Json& line) { metrics.push_back(line); },
            .write_result =
                [&trainer](const fs::path& into) {
                  write_together(into, "weights", trainer.parameters().by_name(trainer.parameters().weights()));
                },
            .weights_file = "weights",
            .signal = [] { return 0; }};
  }

  testing::TemporaryFolder folder;
  model::Decoder decoder = testing::random_decoder(testing::tiny_llama(kBlocks));
  ops::Backend backend;
  parallel::Group group;
  std::vector<Example> examples = {make_example(1, 9, 1), make_example(2, 40, 30), make_example(3, 12, 6)};
  std::vector<Row> rows = {{examples.data(), 1}, {&examples[1], 2}, {&examples[2], 3}};
  std::vector<Json> metrics;
};

TEST_F(Training, MicroBatchesAndRecomputingChangeNothing) {
  for (const float dropout : {0.0F, 0.2F}) {
    StepReport whole;
    const Tensor expected = step_gradient(dropout, {.micro_batch_tokens = 1000}, whole);
    EXPECT_EQ(whole.trained_tokens, 37);
    for (const TrainerSettings& plan : {TrainerSettings{1, 0}, TrainerSettings{1, 1}, TrainerSettings{48, 1},
                                        TrainerSettings{1000, kBlocks}, TrainerSettings{1000, 1, {true, true}}}) {
      StepReport cut;
      EXPECT_TRUE(is_close(step_gradient(dropout, plan, cut), expected, 1e-4));
      EXPECT_NEAR(cut.loss, whole.loss, 1e-5 * whole.loss);
    }
  }
}

TEST_F(Training, PackedRowsDoNotSeeEachOther) {
  const model::Adapter adapter = make_adapter();
  const model::Packing packing{.most_tokens = 100, .adapter = &adapter};
  const model::Schedule schedule{decoder, backend, group};
  const Tensor alone = schedule.logits(model::make_batches({rows[2]}, packing)[0])[0];
  const Example replacement = make_example(9, 30, 2);
  for (const Row& other : {rows[1], Row{&replacement}}) {
    const model::Batch batch = model::make_batches({other, rows[2]}, packing)[0];
    EXPECT_EQ(batch.labels.numel(), other.example->trained_tokens() + 6) << "no token predicts the next row";
    EXPECT_TRUE(is_close(schedule.logits(batch)[0].slice(0, -6), alone, 1e-5));
  }
}

TEST_F(Training, ACommonPrefixIsComputedAtMostTwice) {
  const auto computed = [&](int64_t most_tokens, bool dropout) {
    const model::Adapter adapter = make_adapter(dropout ? 0.1F : 0);
    int64_t tokens = 0;
    for (const model::Batch& batch : model::make_batches(rows, decoder.packing(adapter, most_tokens, true)))
      tokens += batch.ids.numel();
    return tokens;
  };
  const int64_t all = 8 + 39 + 11;
  EXPECT_EQ(computed(100, true), all);
  EXPECT_EQ(computed(100, false), all - 2 * 4);
  EXPECT_EQ(computed(1, false), all - 4);
}

TEST_F(Training, TheScheduleAllReducesOnceAStageInEachDirection) {
  struct Doubling : parallel::Group {
    Wait start_all_reduce(const Tensor& partial) const override {
      ++sums;
      return [partial] { partial.mul_(2); };
    }
    mutable int sums = 0;
  } two_equal_ranks;
  model::Decoder shard = decoder;
  model::Decoder whole = decoder;
  for (model::Projection* each : whole.projections()) {
    if (each->partition.kind == model::Partition::Kind::kRow) each->weight.values = each->weight.values * 2;
  }
  Tensor& shard_tokens = shard.vocabulary.embedding.weight.values;
  Tensor& whole_tokens = whole.vocabulary.embedding.weight.values;
  for (Tensor* tokens : {&shard_tokens, &whole_tokens}) *tokens = tokens->clone().requires_grad_();

  const model::Batch batch = model::make_batches(rows, {100})[0];
  EXPECT_TRUE(is_close(model::Schedule{shard, backend, two_equal_ranks}.train({&batch, 1}),
                       model::Schedule{whole, backend, group}.train({&batch, 1}), 1e-5));
  EXPECT_TRUE(is_close(shard_tokens.grad(), whole_tokens.grad(), 1e-4));
  EXPECT_EQ(two_equal_ranks.sums, kBlocks * 2 * 2);
}

TEST_F(Training, AnInfiniteGradientIsNeitherAppliedNorSaved) {
  model::Adapter adapter = make_adapter();
  Trainer trainer(decoder, adapter, model::trained_parameters(decoder, adapter), backend,
                  parallel::Groups::alone(group), {.micro_batch_tokens = 100});
  LoopHooks hooks = make_hooks(trainer);
  std::vector<Tensor> weights_before;
  hooks.rows = [&](int64_t step) {
    weights_before.push_back(trainer.parameters().weights().clone());
    if (step == 3 || step >= 6) trainer.parameters().gradients()[0] = INFINITY;
    return rows;
  };
  const Checkpoints checkpoints(folder.path(), 1);
  Loop loop(
      trainer, checkpoints,
      {.steps = 20, .update = [](int64_t, int64_t) { return kernels::AdamWStep{0.01}; }, .clip = 1, .save_every = 1},
      hooks);

  EXPECT_THAT([&] { loop.run(); }, ::testing::ThrowsMessage<Error>(::testing::HasSubstr("stopped at step 8")));
  EXPECT_EQ(metrics[2]["grad_norm"], "inf");
  EXPECT_TRUE(weights_before[3].equal(weights_before[2]));
  EXPECT_FALSE(weights_before[4].equal(weights_before[3]));
  for (const char* file : {"weights", "optimizer.safetensors"}) {
    for (const auto& [name, tensor] : formats::read_safetensors(checkpoints.newest()->folder / file)) {
      EXPECT_TRUE(tensor.isfinite().all().item<bool>()) << name;
    }
  }
}

TEST(Checkpoints, KeepsTheNewestByStepAndFallsBackPastDamage) {
  const testing::TemporaryFolder folder;
  const Checkpoints checkpoints(folder.path(), 2);
  const auto write = [](const fs::path& into) { write_file(into / "weights", "values"); };
  for (const int64_t step : {8, 9, 10}) checkpoints.save(step, {{"step", step}}, write);
  EXPECT_THROW(checkpoints.save(11, {}, [](const fs::path&) { throw Error("no space"); }), Error);
  std::set<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder.path())) names.insert(entry.path().filename());
  EXPECT_THAT(names, ElementsAre("checkpoint-10", "checkpoint-9"));

  folder.write("checkpoint-10/weights", "valuez");
  EXPECT_EQ(checkpoints.newest()->state["step"], 9);
  folder.write("checkpoint-10/checkpoint.json", R"({"format_version": 99})");
  EXPECT_THAT([&] { checkpoints.newest(); }, testing::refused_with("from a newer Graft"));
}

}  // namespace
}  // namespace graft::train
