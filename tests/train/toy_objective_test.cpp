// An objective that is defined here alone: a preference loss over pairs of rows, against the base model.
#include <ATen/ops/log_sigmoid.h>
#include <gtest/gtest.h>

#include <numbers>

#include "model/adapters/saving.h"
#include "support/files.h"
#include "support/models.h"
#include "support/tensors.h"
#include "train/loop.h"

namespace graft::train {
namespace {

// Rows 2i and 2i + 1 are a preferred answer and a rejected one. A pair's margin is how much more the adapter favours
// the first than the base does, and its loss is -log sigmoid(margin).
class Preference final : public Objective {
 public:
  int64_t rows_together() const override { return 2; }
  std::vector<std::string> metric_names() const override { return {"margin"}; }

  StepLoss begin_step(const Step& step, const model::Schedule& schedule) const override {
    const Tensor reference = at::zeros({step.rows()});
    step.score(schedule, model::no_adapter(), [&](const model::Batch& batch, const Tensor& log_probabilities) {
      reference.index_add_(0, at::tensor(batch.output_rows), log_probabilities);
    });
    const auto terms = [reference](const model::Batch& batch, const Tensor& log_probabilities) {
      const Tensor rows = at::tensor(batch.output_rows);
      const Tensor gains = (-reference).index_add(0, rows, log_probabilities).view({-1, 2});
      const Tensor in_batch = at::zeros({gains.size(0)}, at::kBool).index_fill_(0, rows.floor_divide(2), true);
      const Tensor margins = (gains.select(1, 0) - gains.select(1, 1)).masked_select(in_batch);
      return BatchTerms{.loss = -at::log_sigmoid(margins).sum(), .metrics = margins.sum().view(1)};
    };
    return {.divisor = static_cast<double>(step.rows()) / 2, .terms = terms};
  }
};

class ToyObjective : public ::testing::Test {
 protected:
  struct Result {
    StepReport report;
    Tensor gradient;
  };

  ToyObjective() {
    for (const int64_t length : {9, 14, 20, 8, 11, 12})
      examples.push_back(testing::make_example(length, length, length / 3));
    for (const data::Example& example : examples) rows.push_back({&example});
  }

  // The gradient is recovered from AdamW's running mean.
  Result take_step(model::Adapter adapter, const std::vector<model::Row>& some, const TrainerSettings& settings) const {
    Trainer trainer(decoder, adapter, model::trained_parameters(decoder, adapter), backend,
                    parallel::Groups::alone(group), settings);
    const StepReport report = trainer.step(some, {.lr = 0}, 0);
    return {report, trainer.optimizer().mean() * 10};
  }

  // Works the pairs' loss and gradient out from supervised steps on one row at a time.
  Result by_hand(const model::Adapter& adapter) const {
    Result total{.gradient = at::zeros({})};
    for (size_t first = 0; first < rows.size(); first += 2) {
      double margin = 0;
      Tensor d_margin = at::zeros({});
      for (const size_t row : {first, first + 1}) {
        const double sign = static_cast<double>(examples[row].trained_tokens()) * (row == first ? -1 : 1);
        const Result policy = take_step(adapter, {rows[row]}, {100});
        const Evaluation base = evaluate({decoder, backend, group}, std::vector{examples[row]}, {100});
        margin += sign * (policy.report.loss - base.loss);
        d_margin = d_margin + sign * policy.gradient;
      }
      total.report.loss += std::log1p(std::exp(-margin)) / 3;
      total.gradient = total.gradient - d_margin / (1 + std::exp(margin)) / 3;
    }
    return total;
  }

  static TrainerSettings preferring(TrainerSettings settings) {
    settings.objective = std::make_shared<Preference>();
    return settings;
  }

  const ops::Backend backend{};
  const parallel::Group group{};
  const model::Decoder decoder = testing::random_decoder(testing::tiny_llama(2));
  std::vector<data::Example> examples;
  std::vector<model::Row> rows;
};

TEST_F(ToyObjective, ItsGradientIsRightHoweverTheStepIsDivided) {
  // The head is frozen, then trained whole, and then adapted, which are its three paths.
  for (const formats::LoraConfig& config :
       {formats::LoraConfig{.rank = 2}, formats::LoraConfig{.rank = 2, .modules_to_save = {"lm_head"}},
        formats::LoraConfig{.rank = 2, .targets = {"all-linear", "lm_head"}}}) {
    const model::Adapter adapter = testing::random_adapter(decoder, config);
    const Result expected = by_hand(adapter);
    for (const TrainerSettings& settings :
         {TrainerSettings{1000}, TrainerSettings{1}, TrainerSettings{24, 1}, TrainerSettings{30, 2, {true, true}}}) {
      const Result actual = take_step(adapter, rows, preferring(settings));
      EXPECT_NEAR(actual.report.loss, expected.report.loss, 1e-4);
      EXPECT_TRUE(testing::is_close(actual.gradient, expected.gradient, 1e-3));
    }
  }
}

TEST_F(ToyObjective, TheLoopTrainsValidatesAndRecordsIt) {
  formats::LoraConfig config{.rank = 2};
  model::Adapter adapter = model::start_adapter(decoder, config, 0);
  Trainer trainer(decoder, adapter, model::trained_parameters(decoder, adapter), backend,
                  parallel::Groups::alone(group), preferring({24}));
  std::vector<Json> lines;
  const testing::TemporaryFolder folder;
  const Checkpoints checkpoints(folder.path(), 1);
  Loop(
      trainer, checkpoints,
      {.steps = 10, .update = [](int64_t, int64_t) { return kernels::AdamWStep{0.01}; }, .ends_with_checkpoint = false},
      {.rows = [&](int64_t) { return rows; },
       .validate = [&](int64_t) { return trainer.evaluate(examples); },
       .record = [&](const Json& line) { lines.push_back(line); },
       .signal = [] { return 0; }})
      .run();
  // A fresh adapter is the reference, so every margin starts at 0.
  EXPECT_NEAR(lines.front()["loss"].get<double>(), std::numbers::ln2, 1e-5);
  EXPECT_NEAR(lines.front()["margin"].get<double>(), 0, 1e-4);
  EXPECT_LT(lines.back()["eval_loss"].get<double>(), 0.2);
  EXPECT_GT(lines.back()["eval_margin"].get<double>(), 1);
}

}  // namespace
}  // namespace graft::train
