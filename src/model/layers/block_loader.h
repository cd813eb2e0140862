// Builds the modules and the stages of one block from a checkpoint's tensors.
#pragma once

#include "model/layers/stage.h"
#include "model/tensor_source.h"

namespace graft::model {

NormLayer load_norm(TensorSource& source, const std::string& name, int64_t size, const NormStyle& style);

// Module names here are relative to the block, such as "self_attn.o_proj".
class BlockLoader {
 public:
  BlockLoader(const Config& config, int64_t index, TensorSource& source, std::vector<Stage>& stages);

  const Config& config() const { return config_; }
  int64_t index() const { return index_; }
  std::string path_of(const std::string& module) const { return prefix_ + module; }

  // A loader that adds stages to the same block, but whose module names are relative to the model's body.
  BlockLoader outside_blocks() const;
  // A loader for modules whose weights are stored as [in, out].
  BlockLoader with_transposed_weights() const;

  // A norm that every rank applies alike, after the all-reduce.
  NormLayer whole_norm(const std::string& module, const NormStyle& style);
  // A norm that every rank has whole, and that feeds its own shard of what follows, as a norm on each head does.
  NormLayer replicated_norm(const std::string& module, int64_t size, const NormStyle& style);
  // A norm whose gain is sharded as its input is.
  NormLayer sharded_norm(const std::string& module, int64_t size, const NormStyle& style);
  Constant constant(const std::string& tensor, int64_t size, float initial);
  // A vector that every rank has whole, and that feeds its own shard of what follows.
  BareParameter replicated_bare(const std::string& tensor, int64_t size);
  // A tensor whose first axis has these sections, and whose other axes have the sizes `inner`.
  BareParameter bare(const std::string& tensor, const std::vector<int64_t>& sections, std::vector<int64_t> inner = {});
  // An embedding table that every rank has whole, and that is mapped.
  BareParameter table(const std::string& module, int64_t rows, int64_t width);
  // A linear layer whose outputs are sharded, each of the `widths` by itself. There is a module for each width, or one
  // module for all of them.
  Linear column_parallel(const std::vector<std::string>& modules, int64_t in, const std::vector<int64_t>& widths,
                         bool biased = false);
  // A linear layer from sharded inputs back to the hidden size.
  Linear row_parallel(const std::string& module, int64_t in, bool biased = false);
  // A linear layer that every rank has whole, and that feeds its own shard of what follows.
  Linear replicated(const std::string& module, int64_t in, int64_t out, bool biased = false);

  // Appends x + output_norm(mixer(norm(x))) to the decoder. Either norm's name may be empty.
  void add_stage(const std::string& norm, AnyMixer mixer, const std::string& output_norm = "");
  // Multiplies the result of the stages so far by the one value of this tensor.
  void scale_result(const std::string& tensor);

 private:
  Linear linear_of(std::vector<Projection> parts) const;
  Projection projection(const std::string& module, int64_t in, int64_t out, bool biased, Partition partition);

  const Config& config_;
  int64_t index_;
  std::string prefix_;
  bool transposed_;
  TensorSource& source_;
  std::vector<Stage>& stages_;
};

}  // namespace graft::model
