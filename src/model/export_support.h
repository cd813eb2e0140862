// What llama.cpp and vLLM can do with a model family. Each family states its own, and export/ acts on it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "kernels/types.h"

namespace graft::model {

// llama.cpp has a graph for each architecture. A graph fixes some settings, and reads the others from the file.
struct LlamaCppGraph {
  // What it does with a module that holds both gate and up.
  enum class FusedMlp { kHoldsAsUp, kHoldsAsGateUp, kSplits };

  std::string name;  // Empty if llama.cpp lacks the family.
  kernels::Nonlinearity nonlinearity = kernels::Nonlinearity::kSilu;
  bool rotates_adjacent_pairs = false;  // Its RoPE pairs a head's values 2i and 2i + 1, not i and i + size / 2.
  bool takes_rope_tables = false;
  bool takes_head_size = true;  // Otherwise it assumes hidden / heads.
  bool takes_biases = false;    // Every graph takes those of Q, K and V; this is about the others.
  bool takes_windows = false;
  int64_t blocks_of_27b = 0;  // At this depth it scales attention by hidden / heads, not by the head's size.
  bool takes_partial_rope = false;
  bool takes_multipliers = false;  // It reads Granite's four. In other graphs, any multipliers go into the weights.
  bool takes_routing = false;      // Otherwise the router's weights are always normalised, and never scaled or grouped.
  bool takes_dense_blocks = false;  // A mixture's first blocks may have an MLP in place of experts.
  bool needs_own_head = false;      // It can't tie the head to the embedding.
  FusedMlp fused_mlp = FusedMlp::kHoldsAsUp;
  int64_t rope_period = 0;    // If it isn't 0, the graph leaves RoPE out of the last block of each such period.
  bool scales_scores = true;  // Otherwise its attention scale is 1.
  std::string final_norm = "output_norm";  // Its name for the norm before the head.
  std::string mlp_norm = "ffn_norm";       // Its name for the norm before the MLP.
  std::vector<int32_t> rope_axes;          // For a multimodal RoPE, the number of frequencies on each axis.
  std::map<std::string, int64_t> sizes;    // Further metadata, by the key that follows the architecture's name.
};

// The modules on which vLLM 0.11.0 and 0.12.0 apply a LoRA.
enum class VllmLora { kNone, kBlocks, kBlocksAndTables };

struct ExportSupport {
  LlamaCppGraph llama_cpp;
  VllmLora vllm = VllmLora::kBlocks;
};

}  // namespace graft::model
