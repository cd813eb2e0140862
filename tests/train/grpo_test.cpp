#include <gtest/gtest.h>

#include "model/adapters/saving.h"
#include "support/models.h"
#include "support/tensors.h"
#include "train/objectives/objectives.h"
#include "train/trainer.h"

namespace graft::train {
namespace {

// Completions of 1 and 30 tokens have the advantage 1, and a third is masked. So the gradient is that of supervised
// training on the 31 tokens, and the loss is -1.
TEST(Grpo, TheDivisorIsTheStepsUnmaskedTokensInAnySplit) {
  const ops::Backend backend;
  const parallel::Group group;
  const model::Decoder decoder = testing::random_decoder(testing::tiny_llama(2));
  const std::vector<data::Example> rows = {testing::make_example(1, 6, 1), testing::make_example(2, 35, 30), {}};
  ASSERT_EQ(rows[0].trained_tokens() + rows[1].trained_tokens(), 31);
  const auto step_with = [&](const TrainerSettings& settings) {
    model::Adapter adapter = testing::random_adapter(decoder, {.rank = 2});
    Trainer trainer(decoder, adapter, model::trained_parameters(decoder, adapter), backend,
                    parallel::Groups::alone(group), settings);
    StepRows taken(rows, [](size_t) { return 0; });
    taken.rollouts = std::make_shared<Rollouts>(Rollouts{.completions = {{{1, 1}}, {{1, 30}}, {{1, 0}}}});
    const double loss = trainer.queue(trainer.prepare(taken), {.lr = 0}, 0).report().loss;
    return std::pair(loss, trainer.optimizer().mean());
  };
  const Tensor expected = step_with({1000}).second;
  for (const int64_t tokens : {1, 1000}) {
    const auto [loss, gradient] =
        step_with({.micro_batch_tokens = tokens, .objective = make_objective(GrpoSettings(), {})});
    EXPECT_NEAR(loss, -1, 1e-9);
    EXPECT_TRUE(testing::is_close(gradient, expected, 1e-4));
  }
}

}  // namespace
}  // namespace graft::train
