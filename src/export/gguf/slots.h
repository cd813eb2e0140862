// Where llama.cpp keeps each module of a model, and in what order.
#pragma once

#include "export/gguf/architecture.h"
#include "ops/tensor.h"

namespace graft::exporting::gguf {

// One tensor of the file, and how it follows from a module's. The steps apply in the order of the fields.
struct Slot {
  enum class Kind { kTokens, kPositions, kHead, kNorm, kProjection, kRouter, kExpert, kBare };

  std::string name;  // "blk.0.attn_q"
  Kind kind;
  int64_t expert = 0;       // The experts of a block share one name, and are stacked.
  bool takes_lora = true;   // Otherwise llama.cpp loads a LoRA on it, but never applies it.
  bool transposed = false;  // A checkpoint holds the weight as [in, out].

  double offset = 0;          // This is added to a norm's gain.
  Tensor scales;              // These multiply the outputs: f32, one for each or one for all. They may be undefined.
  bool negated_exp = false;   // The file holds -exp(x).
  Tensor outputs;             // int64: the module's output that each row in the file has. If undefined, all in order.
  std::vector<int64_t> runs;  // If the inputs are reordered in equal runs, the module's run that each of the file's is.
  int64_t groups = 0;         // If this isn't 0, the rows are divided into that many groups, along a new first axis.
  bool transposes_groups = false;

  // Applies the steps that concern the outputs to a weight, a bias, a gain or an adapter's B.
  Tensor arrange(const Tensor& rows) const;
  // Applies those that concern the inputs to a weight or an adapter's A.
  Tensor arrange_inputs(const Tensor& columns) const;
  // These two take a tensor or a shape as a checkpoint has it.
  Tensor in_file(const Tensor& tensor) const;
  std::vector<int64_t> shape_in_file(std::vector<int64_t> shape) const;
};

// Slots by their modules' paths. A module has several if llama.cpp splits it. A bare parameter's slot is under the
// tensor's own name, and has the tensor's whole name in the file.
using Slots = std::multimap<std::string, Slot>;

Slots slots_outside_blocks(const model::Config& config);
Slots slots_of_block(const model::Config& config, const Architecture& architecture, int64_t block);
Slots slots_of(const model::Config& config, const Architecture& architecture);

// The slots of a checkpoint's tensor, each with the tensor's whole name in the file.
std::vector<Slot> slots_for(const Slots& slots, const std::string& tensor);

// Writes the next tensor's values. `rows` may have any floating-point type and layout.
void append(formats::GgufWriter& writer, const Tensor& rows);

}  // namespace graft::exporting::gguf
