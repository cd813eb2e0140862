// An adapter: all that fine-tuning changes in a base model, held apart from it.
//
// The base is never modified. A batch says which of its rows use which adapter, and each layer looks its own modules
// up here by name. Training, evaluation, serving and export all use this one type; adapters/ makes, loads and saves it.
#pragma once

#include <string>
#include <unordered_map>

#include "kernels/serving.h"
#include "ops/backend.h"

namespace graft::model {

// LoRA adds scale * B A to a weight. DoRA then gives each row of the sum the length `magnitude`.
struct LowRank {
  Tensor a;  // [rank, in]
  Tensor b;  // [out, rank]
  double scale = 1;
  float dropout = 0;
  bool dora = false;
  Tensor magnitude;    // [out]. If it is undefined, the first refresh_dora sets it to row_lengths.
  Tensor row_lengths;  // Of W + scale * B A, as of the last refresh_dora. As in PEFT, autograd takes it for a constant.
  Tensor base_squares;  // The squared lengths of W's rows.
  Tensor bias;          // [out]: PEFT's lora_bias, which is scaled too. It may be undefined.

  Tensor gain() const { return magnitude / row_lengths; }
};

// A tensor that is used in place of one of the base's parameters, as for PEFT's modules_to_save.
struct Replacement {
  enum class Role {
    kTrained,
    kFrozen,    // It came with a starting adapter, and is saved again unchanged.
    kBaseCopy,  // It has the base's values, so it isn't saved. It unties a head, or keeps a table whole.
  };

  Tensor value;
  Role role = Role::kFrozen;
  bool transposed = false;  // A matrix is [in, out].
};

// Rows that replace some of a table's or follow its last, so that a few can train while the table stays frozen.
struct TokenRows {
  Tensor ids;     // int64 [count]; undefined if there are none.
  Tensor values;  // f32 [count, hidden]

  bool defined() const { return ids.defined(); }
};

// The layout of a served adapter's low-rank updates and biases, which lets one kernel apply many adapters to a batch.
struct PackedUpdates {
  struct OfLinear {
    std::vector<kernels::Patch> patches;  // One for each projection.
    int64_t rank = 0;                     // The sum of the patches' ranks.
    bool rescales = false;                // Some patch has a gain or a bias.
  };

  Tensor values;  // The patches' matrices and vectors, in the order in which a forward pass reads them.
  std::unordered_map<std::string, OfLinear> linears;  // By the name of a linear layer's first projection.
  bool fully_sharded = false;  // S-LoRA's scheme: the ranks also shard the factor that each would otherwise hold whole.
};

struct Adapter {
  std::unordered_map<std::string, LowRank> low_ranks;         // By the name of a projection, or of a stack of experts.
  std::unordered_map<std::string, Replacement> replacements;  // By the name of a base parameter.
  TokenRows embedding_rows, head_rows;
  int64_t new_tokens = 0;         // How many tokens it adds to the base's vocabulary.
  bool has_whole_tables = false;  // Its embedding and head are whole, although the base's are sharded.
  PackedUpdates packed;           // pack_for_serving moves what it can here from low_ranks and replacements.

  // By the name of a linear layer's first projection, as of the last refresh_joined_factors. It is empty without one.
  std::unordered_map<std::string, ops::JoinedFactors> joined_factors;

  // These return null if the adapter has none. `suffix` is ".weight" or ".bias", or empty after a parameter's name.
  const LowRank* low_rank(const std::string& module) const { return find(low_ranks, module); }
  const Replacement* replacement(const std::string& module, const char* suffix = "") const {
    return replacements.empty() ? nullptr : find(replacements, module + suffix);
  }
  const PackedUpdates::OfLinear* packed_linear(const std::string& module) const { return find(packed.linears, module); }
  const ops::JoinedFactors* joined(const std::string& module) const { return find(joined_factors, module); }

  // The tensor to use for a parameter whose value in the base is `base`.
  const Tensor& value_of(const std::string& module, const char* suffix, const Tensor& base) const {
    const Replacement* own = replacement(module, suffix);
    return own != nullptr ? own->value : base;
  }
  const Tensor& value_of(const std::string& module, const char* suffix, Tensor&& base) const = delete;
  bool trains(const std::string& parameter) const {
    const Replacement* own = replacement(parameter);
    return own != nullptr && own->role == Replacement::Role::kTrained;
  }
  // Whether the adapter's file holds this parameter.
  bool saves(const std::string& parameter) const {
    const Replacement* own = replacement(parameter);
    return own != nullptr && own->role != Replacement::Role::kBaseCopy;
  }

 private:
  template <class Value>
  static const Value* find(const std::unordered_map<std::string, Value>& map, const std::string& key) {
    if (map.empty()) return nullptr;
    const auto found = map.find(key);
    return found == map.end() ? nullptr : &found->second;
  }
};

// The adapter that changes nothing. Rows that use the base alone have this one.
inline const Adapter& no_adapter() {
  static const Adapter kNone;
  return kNone;
}

}  // namespace graft::model
