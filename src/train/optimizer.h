#pragma once

#include "formats/safetensors.h"
#include "model/decoder.h"

namespace graft::train {

// PyTorch's AdamW over flat f32 buffers. The parameters and their gradients become views of those buffers.
class AdamW {
 public:
  AdamW(std::vector<model::Parameter> parameters, const ops::Backend& backend);

  double gradient_norm() const;
  // Updates the weights and zeroes the gradients.
  void step(kernels::AdamWStep step);
  void discard_gradients() { state_.gradients.zero_(); }
  bool weights_are_finite() const;

  const ops::AdamWState& state() const { return state_; }
  // Views of one of the flat buffers, under `prefix` + each parameter's name: a form that outlives the buffers' layout.
  formats::NamedTensors by_name(const Tensor& flat, const std::string& prefix = "") const;

 private:
  const ops::Backend& backend_;
  std::vector<model::Parameter> parameters_;  // Those that decay come first.
  int64_t decaying_values_ = 0;
  ops::AdamWState state_;
};

}  // namespace graft::train
