// LoRA adapters as PEFT saves them.
#pragma once

#include "formats/lora_config.h"
#include "formats/safetensors.h"

namespace graft::formats {

inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
// Where `tune` keeps an adapter within the folder of the model that it is merged into.
inline constexpr const char* kAdapterSubfolder = "adapter";
inline constexpr const char* kNewEmbeddingsFile = "new_embeddings.safetensors";

// Hashes that tell one model's weights from another's: see model/identity.h.
struct WeightsIdentity {
  std::string projections;  // Of the matrices in the blocks.
  std::string others;       // Of the tables, norms and biases, which quantisation leaves as they are.
  bool prequantized = false;

  // A checkpoint that is stored in 4 bits matches its original by the tensors that the two have in common.
  bool matches(const WeightsIdentity& other) const {
    return others == other.others && (prequantized != other.prequantized || projections == other.projections);
  }
};

// What an adapter was trained against. It is kept in the metadata of kAdapterWeightsFile, which goes wherever the
// weights go and which PEFT and vLLM pass over. PEFT would warn of an unknown key in adapter_config.json.
struct BaseRecord {
  WeightsIdentity weights;
  bool nf4 = false;
};

struct PeftAdapter {
  LoraConfig config;
  std::string base_model;     // May be empty.
  std::string base_revision;  // May be empty.
  bool base_is_transposed = false;
  NamedTensors tensors;
  std::string place;  // For messages.
  // vLLM 0.11's kNewEmbeddingsFile: [new tokens, hidden], the rows that follow the base's. Either may be undefined.
  Tensor new_input_rows, new_output_rows;
  std::optional<BaseRecord> base_record;  // Empty for the adapters of other tools, and of release 0.1.
};

// What an adapter holds for one module, in the file's types. Any of them may be undefined.
struct ModuleTensors {
  Tensor a;  // [rank, in], where an embedding's `in` is its number of rows.
  Tensor b;  // [out, rank]
  bool is_embedding = false;
  Tensor lora_bias;  // Added to the output, times the scale.
  Tensor magnitude;  // DoRA's.
  Tensor weight;     // Replaces the base's: modules_to_save, or a table that PEFT saved because it was adapted or grew.
  Tensor bias;       // Replaces the base's.
  Tensor token_rows;  // Replace the rows config.token_ids_of(module).
};

// By module path, such as "model.layers.0.mlp.up_proj". A tensor with a name that PEFT doesn't give is an InputError.
std::map<std::string, ModuleTensors> modules_of(const PeftAdapter& adapter);

// The names of a module's tensors.
struct PeftNames {
  explicit PeftNames(const std::string& module, bool is_embedding = false);

  std::string a, b, lora_bias, magnitude, token_rows;
  std::string token_table;                   // The weight under token_rows.
  std::string weight, bias;                  // In a module without A and B.
  std::string adapted_weight, adapted_bias;  // In one with them.
};

bool holds_adapter(const fs::path& folder);
// The folder's kAdapterSubfolder, if only that holds an adapter; otherwise the folder. The next two look there.
fs::path adapter_files_in(const fs::path& folder);
std::optional<BaseRecord> read_base_record(const fs::path& folder);
// Refuses, by name, every setting that would change the result and isn't implemented.
PeftAdapter read_peft_adapter(const fs::path& named);
// Also writes kNewEmbeddingsFile, if there are such rows.
void write_peft_adapter(const fs::path& folder, const PeftAdapter& adapter);

}  // namespace graft::formats
