#include "cli/iteration_log.h"

#include <utility>

#include "base/log.h"

namespace graft::cli {

void IterationLog::add(const Json& line) {
  const bool skipped = line.contains("skipped");
  ++so_far_.steps;
  so_far_.seconds += line.at("seconds").get<double>();
  so_far_.skipped += skipped ? 1 : 0;
  so_far_.not_finite += line.at("loss").is_number() ? 0 : 1;
  so_far_.loss += skipped ? 0 : line.at("loss").get<double>();
  const int64_t step = line.at("step");
  if (step % interval_ != 0 && step != steps_) return;

  const Interval past = std::exchange(so_far_, {});
  std::string text = fmt::format(
      "iteration {:8}/{:8} | consumed samples: {:12} | elapsed time per iteration (ms): {:.1f} | learning rate: {:.3E} "
      "| "
      "global batch size: {:5} |",
      step, steps_, line.at("consumed_samples").get<int64_t>(), 1000 * past.seconds / static_cast<double>(past.steps),
      line.at("lr").get<double>(), batch_size_);
  if (past.skipped < past.steps)
    text += fmt::format(" lm loss: {:.6E} |", past.loss / static_cast<double>(past.steps - past.skipped));
  text += fmt::format(" loss scale: {:.1f} |", line.value("loss_scale", 1.0));
  if (!skipped) text += fmt::format(" grad norm: {:.3f} |", line.at("grad_norm").get<double>());
  if (line.contains("num_zeros")) text += fmt::format(" num zeros: {} |", line.at("num_zeros").get<int64_t>());
  log::info("{} number of skipped iterations: {:3} | number of nan iterations: {:3} |", text, past.skipped,
            past.not_finite);
}

}  // namespace graft::cli
