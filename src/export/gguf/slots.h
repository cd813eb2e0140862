// Where llama.cpp keeps each module of a model, and in what order.
#pragma once

#include "export/gguf/architecture.h"
#include "ops/tensor.h"

namespace graft::exporting::gguf {

struct Slot {
  enum class Kind { kTokens, kPositions, kHead, kNorm, kProjection, kRouter, kExpert, kBare };

  std::string name;  // "blk.0.attn_q"
  Kind kind;
  int64_t expert = 0;      // The experts of a block share one name, and are stacked.
  bool takes_lora = true;  // Otherwise llama.cpp loads a LoRA on it, but never applies it.
  // Reorders and scales the module's outputs: the rows of its weight or of an adapter's B, or its bias or gain.
  std::function<Tensor(const Tensor&)> arrange = [](const Tensor& rows) { return rows; };
  // Likewise reorders its inputs: the columns of its weight or of an adapter's A.
  std::function<Tensor(const Tensor&)> arrange_inputs = [](const Tensor& columns) { return columns; };
};

// Returns each module's slot, by the module's path. A bare parameter's slot is under the tensor's own name, and has the
// tensor's whole name in the file.
std::map<std::string, Slot> slots_of(const model::Config& config, const Architecture& architecture);

// Writes the next tensor's values. `rows` may have any floating-point type and layout.
void append(formats::GgufWriter& writer, const Tensor& rows);

}  // namespace graft::exporting::gguf
