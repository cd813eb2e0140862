// A mixer that is defined here alone. Adapters, training, the memory plan, merging and serving all work with it.
#include <ATen/ops/silu.h>
#include <gmock/gmock.h>

#include "infer/model.h"
#include "model/adapters/merging.h"
#include "model/adapters/saving.h"
#include "model/mixers/mlp.h"
#include "support/models.h"
#include "support/tensors.h"
#include "train/memory/plan.h"
#include "train/trainer.h"

namespace graft::model {
namespace {

using testing::is_close;

// y_t = out(silu(g_t) * g_(t-1)), where g = in(x), and g is 1 before a row's first token.
class TokenShift final : public Mixer {
 public:
  static constexpr int64_t kWidth = 24;

  explicit TokenShift(BlockLoader& block)
      : in_(block.column_parallel({"shift.in_proj"}, block.config().hidden, {kWidth})),
        out_(block.row_parallel("shift.out_proj", kWidth)) {}

  Modules modules() override { return {.linears = {&in_, &out_}}; }
  MixerTraits traits() const override { return {.cached_values = kWidth}; }
  MixerMemory memory(const Adapter& /*adapter*/, int64_t ranks) const override {
    return {.stored = 3 * kWidth / ranks};
  }

  Tensor partial(const MixerCall& call, const ops::Activation& x) const override {
    const Pass& pass = call.pass;
    const Tensor g = in_(pass, x).value;
    if (pass.is_decoding()) call.cache.index_copy_(0, pass.batch.pages.rows, g);
    std::vector<Tensor> previous;
    for (const ops::Segment& segment : pass.batch.segments) {
      previous.push_back(segment.earlier_length == 0 ? g.new_ones({1, g.size(1)}) : last_cached(call, segment));
      previous.push_back(g.narrow(0, segment.begin, segment.length - 1));
    }
    return out_.partial(pass, at::silu(g) * at::cat(previous));
  }
  ops::Activation finish(const Pass& pass, const Tensor& sum) const override { return out_.finish(pass, sum); }

 private:
  static Tensor last_cached(const MixerCall& call, const ops::Segment& segment) {
    const int64_t position = segment.earlier_length - 1;
    const Tensor page =
        call.pass.batch.pages.table.narrow(0, segment.earlier_begin + position / kernels::kPageTokens, 1);
    return call.cache.index_select(0, page * kernels::kPageTokens + position % kernels::kPageTokens);
  }

  Linear in_, out_;
};

// Each block has an MLP and then the shift, so the last stage is one that mixes tokens.
Config toy_family() {
  Config config = testing::tiny_llama(2);
  config.load_block = [](BlockLoader& block) {
    block.add_stage("mlp_norm", Mlp(block, block.config().mlp));
    block.add_stage("shift_norm", TokenShift(block));
  };
  return config;
}

class ToyMixer : public ::testing::Test {
 protected:
  Tensor logits(const Decoder& base, const Adapter& under, const std::vector<Row>& some) const {
    return Schedule{base, backend, group}.logits(make_batches(some, base.packing(under, 1000, false))[0])[0];
  }

  const ops::Backend backend{};
  const parallel::Group group{};
  const Decoder decoder = testing::random_decoder(toy_family());
  Adapter adapter = testing::random_adapter(decoder, {.rank = 2, .dora = true});
  const std::vector<data::Example> examples = {testing::make_example(1, 30, 20), testing::make_example(2, 21, 1)};
  const std::vector<Row> rows = {{examples.data()}, {&examples[1]}};
};

TEST_F(ToyMixer, PackedRowsEqualEachRowAlone) {
  const Tensor alone = at::cat({logits(decoder, adapter, {rows[0]}), logits(decoder, adapter, {rows[1]})});
  EXPECT_TRUE(is_close(logits(decoder, adapter, rows), alone, 1e-5));
}

TEST_F(ToyMixer, ItsProjectionsAreAdaptedAndTrain) {
  const std::string name = "base_model.model.model.layers.1.shift.in_proj.lora_B.weight";
  const Tensor before = adapter_tensors(decoder, adapter).at(name).clone();
  train::Trainer trainer(decoder, adapter, trained_parameters(decoder, adapter), backend,
                         parallel::Groups::alone(group), {.micro_batch_tokens = 32, .recomputed_blocks = 1});
  const double first_loss = trainer.evaluate(examples).loss;
  for (int64_t step = 1; step <= 10; ++step) trainer.step(rows, {.lr = 0.02, .step = step}, 1);
  EXPECT_LT(trainer.evaluate(examples).loss, 0.8 * first_loss);
  EXPECT_FALSE(adapter_tensors(decoder, adapter).at(name).equal(before));
}

TEST_F(ToyMixer, TheMemoryPlanCountsWhatItStores) {
  const auto activation_bytes = [](const Config& config) {
    const train::Workload workload{.longest_row = 1000, .step_tokens = 1000};
    return train::plan_memory(testing::random_decoder(config), {}, workload, int64_t{1} << 40, {1000, 0})
        .activation_bytes;
  };
  Config without = toy_family();
  without.load_block = [](BlockLoader& block) { block.add_stage("mlp_norm", Mlp(block, block.config().mlp)); };
  const int64_t stage_bytes = (without.hidden + 3 * TokenShift::kWidth) * 1000 * 4;
  EXPECT_EQ(activation_bytes(toy_family()) - activation_bytes(without), without.blocks * stage_bytes);
}

TEST_F(ToyMixer, MergingKeepsTheLogits) {
  std::map<std::string, Tensor> tensors;
  for (const MergedTensor& tensor : merge(decoder, adapter).tensors) tensors[tensor.name] = tensor.compute();
  Decoder merged = decoder;
  for (const Parameter& parameter : merged.parameters()) *parameter.tensor = tensors.at(parameter.name);
  EXPECT_TRUE(is_close(logits(merged, no_adapter(), rows), logits(decoder, adapter, rows), 1e-4));
  EXPECT_FALSE(is_close(logits(decoder, no_adapter(), rows), logits(decoder, adapter, rows), 1e-2));
}

TEST_F(ToyMixer, DecodingFromItsCacheEqualsTheWholeRow) {
  const std::vector<int32_t>& ids = examples[0].ids;
  const Tensor expected = logits(decoder, adapter, {rows[0]});  // These predict the tokens from 10 on.
  infer::Model served(decoder, adapter, backend, group);
  served.make_cache(2);
  EXPECT_TRUE(served.logits({{0, {ids.begin(), ids.begin() + 9}, 0, 10, {1}}}).empty());
  for (int64_t at = 9; at + 1 < std::ssize(ids); ++at)
    EXPECT_TRUE(is_close(served.logits({{0, {ids[at]}, at, at + 1, {1, 0}}}).at(0), expected[at - 9], 1e-4)) << at;
}

}  // namespace
}  // namespace graft::model
