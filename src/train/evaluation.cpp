#include "train/evaluation.h"

#include "ops/collectives.h"

namespace graft::train {
namespace {

constexpr size_t kRowsAtOnce = 256;  // Packing takes time that is quadratic in the rows.

// Reads the next rows, as whole groups, and advances `next` past them. The number of ranks has no say in
// where they end, because some objectives compare the rows of one step with each other.
std::vector<data::Example> next_rows(const Examples& examples, size_t& next, size_t group_size) {
  std::vector<data::Example> rows;
  int64_t tokens = 0;
  while (next < examples.count &&
         ((rows.size() < kRowsAtOnce && tokens < kChunkTokens) || rows.size() % group_size != 0)) {
    rows.push_back(examples.at(next++));
    tokens += rows.back().size();
  }
  return rows;
}

}  // namespace

Evaluation evaluate(const model::Schedule& schedule, const Examples& examples, const model::Packing& packing,
                    const Objective& objective, const parallel::Group& data, const SignalCheck& agreed_signal) {
  const std::vector<std::string> names = objective.metric_names();
  const auto group_size = static_cast<size_t>(std::max<int64_t>(objective.rows_together(), 1));
  const Tensor totals = at::zeros({1 + std::ssize(names)}, schedule.backend.activations().dtype(at::kDouble));
  double divisor = 0;
  Evaluation result;
  for (size_t next = 0; next < examples.count;) {
    const StepRows rows(next_rows(examples, next, group_size), [](size_t) { return 0; });
    const Step step(rows, packing, objective.rows_together(), schedule.backend, data);
    const StepSums sums(objective, objective.begin_step(step, schedule), schedule.backend);
    for (size_t chunk = 0; chunk < step.chunks(); ++chunk) {
      const std::vector<model::Batch> batches = step.batches(chunk);
      // A rank that has fewer micro-batches than the others must still join each of their checks for a signal.
      const int64_t rounds = agreed_signal ? ops::max_over(data, std::ssize(batches)) : std::ssize(batches);
      for (int64_t round = 0; round < rounds; ++round) {
        if (const int signal = agreed_signal ? agreed_signal() : 0; signal != 0) return {.signal = signal};
        if (round < std::ssize(batches)) sums.add_loss(schedule.loss(batches[round], sums.batch_loss()));
      }
    }
    totals.add_(sums.sums());
    divisor += sums.divisor();
    result.trained_tokens += step.trained_tokens();
  }
  data.all_reduce(totals);
  const Tensor means = totals.cpu() / divisor;
  const double* values = means.data_ptr<double>();
  result.loss = values[0];
  for (size_t i = 0; i < names.size(); ++i) result.metrics.emplace_back(names[i], values[1 + i]);
  return result;
}

}  // namespace graft::train
