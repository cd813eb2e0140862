#include "train/optim/megatron_schedule.h"

#include <cmath>
#include <numbers>

namespace graft::train {
namespace {

// From 1 down to 0, as x goes from 0 to 1.
double falling(const std::string& style, double x) {
  if (style == "cosine") return (1 + std::cos(std::numbers::pi * x)) / 2;
  if (style == "exponential") return 2 * std::pow(0.5, x) - 1;
  return style == "minus_sqrt" ? 1 - std::sqrt(x) : 1 - x;
}

}  // namespace

double MegatronSchedule::lr(double samples) const {
  if (lr_warmup_steps > 0 && samples <= lr_warmup_steps)
    return init_lr + (max_lr - init_lr) * samples / lr_warmup_steps;
  if (lr_decay_style == "constant") return max_lr;
  if (samples > lr_decay_steps) return min_lr;
  if (lr_decay_style == "inverse-square-root")
    return std::max(min_lr, max_lr * std::sqrt(std::max(lr_warmup_steps, 1.0) / std::max(samples, 1.0)));
  const bool stable_first = lr_decay_style == "WSD";
  const double start = stable_first ? lr_decay_steps - wsd_decay_steps : lr_warmup_steps;
  const double x = std::max(samples - start, 0.0) / (lr_decay_steps - start);
  return min_lr + falling(stable_first ? lr_wsd_decay_style : lr_decay_style, x) * (max_lr - min_lr);
}

double MegatronSchedule::weight_decay(double samples) const {
  return end_wd + falling(wd_incr_style, std::min(1.0, samples / wd_incr_steps)) * (start_wd - end_wd);
}

}  // namespace graft::train
