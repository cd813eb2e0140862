// Where a model's tensors come from. weights/source.h has the implementations.
#pragma once

#include "formats/weights_file.h"
#include "ops/weight.h"

namespace graft::model {

// Hands out each tensor once, under its name in a Hugging Face checkpoint. A tensor that is missing or has another
// shape is an InputError.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  virtual bool has_weight(const std::string& module) const = 0;
  // Returns a module's matrix in the encoding in which it is stored, if possible without reading it.
  virtual ops::Weight take_weight(const std::string& module, int64_t out, int64_t in, bool transposed) = 0;
  // Returns a small tensor in f32, in memory of its own. A source that has no values fills it with `initial`.
  virtual Tensor take_small(const std::string& name, at::IntArrayRef shape, float initial) = 0;
  // This is called once the decoder is complete. Returns the tensors of ModuleNames::carried, and reports any others
  // that are left.
  virtual formats::NamedTensors finish() { return {}; }
};

}  // namespace graft::model
