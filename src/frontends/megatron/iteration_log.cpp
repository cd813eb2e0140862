#include "frontends/megatron/iteration_log.h"

#include <utility>

#include "base/log.h"

namespace graft::megatron {
namespace {

// Sums over the steps since the last log line.
struct Interval {
  int64_t steps = 0, skipped = 0, not_finite = 0;
  double seconds = 0, loss = 0;

  void add(const Json& line) {
    const bool was_skipped = line.contains("skipped");
    ++steps;
    seconds += line.at("seconds").get<double>();
    skipped += was_skipped ? 1 : 0;
    not_finite += line.at("loss").is_number() ? 0 : 1;
    loss += was_skipped ? 0 : line.at("loss").get<double>();
  }
};

// `line` has the metrics of the interval's last step.
void log_interval(const Interval& past, const Json& line, int64_t run_steps) {
  const int64_t step = line.at("step");
  const int64_t samples = line.at("consumed_samples");
  std::string text = fmt::format(
      "iteration {:8}/{:8} | consumed samples: {:12} | elapsed time per iteration (ms): {:.1f} | "
      "learning rate: {:.3E} | global batch size: {:5} |",
      step, run_steps, samples, 1000 * past.seconds / static_cast<double>(past.steps), line.at("lr").get<double>(),
      samples / step);
  if (past.skipped < past.steps)
    text += fmt::format(" lm loss: {:.6E} |", past.loss / static_cast<double>(past.steps - past.skipped));
  text += fmt::format(" loss scale: {:.1f} |", line.value("loss_scale", 1.0));
  if (!line.contains("skipped")) text += fmt::format(" grad norm: {:.3f} |", line.at("grad_norm").get<double>());
  if (line.contains("num_zeros")) text += fmt::format(" num zeros: {} |", line.at("num_zeros").get<int64_t>());
  log::info("{} number of skipped iterations: {:3} | number of nan iterations: {:3} |", text, past.skipped,
            past.not_finite);
}

}  // namespace

workflows::Observer iteration_log(int64_t interval, int64_t steps) {
  return {.on_metrics = [interval, steps, so_far = Interval()](const Json& line) mutable {
    if (!line.contains("loss")) return;
    so_far.add(line);
    const int64_t step = line.at("step");
    if (step % interval == 0 || step == steps) log_interval(std::exchange(so_far, {}), line, steps);
  }};
}

}  // namespace graft::megatron
