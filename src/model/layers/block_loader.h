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

  // A norm that every rank applies to each of its own heads.
  NormLayer head_norm(const std::string& module, int64_t size, const NormStyle& style);
  // A tensor whose first axis has these sections, and whose other axes have the sizes `inner`.
  BareParameter bare(const std::string& tensor, const std::vector<int64_t>& sections, std::vector<int64_t> inner = {});
  // A linear layer whose outputs are sharded, each of the `widths` by itself. There is a module for each width, or one
  // module for all of them.
  Linear column_parallel(const std::vector<std::string>& modules, int64_t in, const std::vector<int64_t>& widths,
                         bool biased = false);
  // A linear layer from sharded inputs back to the hidden size.
  Linear row_parallel(const std::string& module, int64_t in, bool biased = false);
  // A linear layer that every rank has whole, and that feeds its own shard of what follows.
  Linear replicated(const std::string& module, int64_t in, int64_t out, bool biased = false);

  // Appends x + output_norm(mixer(norm(x))) to the decoder. `output_norm` may be empty.
  void add_stage(const std::string& norm, AnyMixer mixer, const std::string& output_norm = "");

 private:
  Projection projection(const std::string& module, int64_t in, int64_t out, bool biased, Partition partition);

  const Config& config_;
  int64_t index_;
  std::string prefix_;
  TensorSource& source_;
  std::vector<Stage>& stages_;
};

}  // namespace graft::model
