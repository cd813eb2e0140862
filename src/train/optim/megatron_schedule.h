#pragma once

#include <string>

#include "base/json.h"

namespace graft::train {

// Megatron's learning rate and weight decay. They follow the samples of the updates made, so a skipped step doesn't
// move them. The names are its scheduler's, and the lengths are in samples.
struct MegatronSchedule {
  double max_lr = 0, min_lr = 0, init_lr = 0;
  double lr_warmup_steps = 0, lr_decay_steps = 0, wsd_decay_steps = 0;
  std::string lr_decay_style, lr_wsd_decay_style;
  double start_wd = 0, end_wd = 0, wd_incr_steps = 0;
  std::string wd_incr_style;

  double lr(double samples) const;
  double weight_decay(double samples) const;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(MegatronSchedule, max_lr, min_lr, init_lr, lr_warmup_steps, lr_decay_steps,
                                 wsd_decay_steps, lr_decay_style, lr_wsd_decay_style, start_wd, end_wd, wd_incr_steps,
                                 wd_incr_style)
};

}  // namespace graft::train
