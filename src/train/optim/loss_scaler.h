#pragma once

#include <algorithm>
#include <cstdint>

namespace graft::train {

// Megatron's dynamic loss scale, which keeps fp16 gradients from vanishing. With a window of 0 it is constant.
struct LossScaler {
  double scale = 0x1p16;
  double least = 1;
  int64_t window = 1000;
  int64_t hysteresis = 2;  // The overflows that it takes to lower the scale, until a clean window has passed.
  int64_t clean_steps = 0;
  int64_t overflows = 0;

  bool can_fall() const { return window > 0 && scale > least; }

  void update(bool overflowed) {
    if (window == 0) return;
    if (overflowed) {
      clean_steps = 0;
      if (++overflows >= hysteresis) scale = std::max(scale / 2, least);
    } else if (++clean_steps == window) {
      clean_steps = overflows = 0;
      scale *= 2;
    }
  }
};

}  // namespace graft::train
