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
  std::string projections;  // The hash of the matrices in the blocks.
  std::string others;       // The hash of the embeddings, norms and biases, which quantisation leaves as they are.
  bool prequantized = false;

  // A checkpoint that is stored in 4 bits matches its original by the tensors that the two have in common.
  bool matches(const WeightsIdentity& other) const {
    return others == other.others && (prequantized != other.prequantized || projections == other.projections);
  }
};

// What an adapter was trained against. It is kept in the metadata of kAdapterWeightsFile, which travels with the
// weights and which PEFT and vLLM ignore. PEFT would warn of an unknown key in adapter_config.json.
struct BaseRecord {
  WeightsIdentity weights;
  bool nf4 = false;  // The base was in 4 bits.
  bool fp4 = false;  // Those were FP4, which Graft loads but never quantises to.
};

struct PeftAdapter {
  LoraConfig config;
  std::string base_model;     // May be empty.
  std::string base_revision;  // May be empty.
  bool base_is_transposed = false;
  NamedTensors tensors;
  std::string place;  // The weights file's path, for messages.
  // vLLM 0.11's kNewEmbeddingsFile: [new tokens, hidden], the rows that follow the base's. Either may be undefined.
  Tensor new_input_rows, new_output_rows;
  std::optional<BaseRecord> base_record;  // Adapters from other tools, and from release 0.1, have none.
};

// What an adapter holds for one module, in the file's types. Any of them may be undefined.
struct ModuleTensors {
  Tensor a;  // [rank, in], where an embedding's `in` is its number of rows.
  Tensor b;  // [out, rank]
  bool is_embedding = false;
  Tensor lora_bias;   // This is multiplied by the scale and added to the output.
  Tensor magnitude;   // DoRA's magnitude vector.
  Tensor weight;      // Replaces the base weight, for modules_to_save or an embedding that was adapted or resized.
  Tensor bias;        // Replaces the base bias.
  Tensor token_rows;  // Replace the rows config.token_ids_of(module).
};

// Groups the tensors by module path, such as "model.layers.0.mlp.up_proj". A name unknown to PEFT is an InputError.
std::map<std::string, ModuleTensors> modules_of(const PeftAdapter& adapter);

// The names of a module's tensors.
struct PeftNames {
  explicit PeftNames(const std::string& module, bool is_embedding = false);

  std::string a, b, lora_bias, magnitude, token_rows;
  std::string token_table;                   // The embedding whose rows token_rows replaces.
  std::string weight, bias;                  // The names in a module that has no A and B.
  std::string adapted_weight, adapted_bias;  // The names in a module that has them.
};

bool holds_adapter(const fs::path& folder);
// Returns kAdapterSubfolder if only that holds an adapter, or else the folder. The next two functions look there.
fs::path adapter_files_in(const fs::path& folder);
std::optional<BaseRecord> read_base_record(const fs::path& folder);
// Refuses, by name, every setting that would change the result and isn't implemented.
PeftAdapter read_peft_adapter(const fs::path& named);
// Also writes kNewEmbeddingsFile, if there are such rows.
void write_peft_adapter(const fs::path& folder, const PeftAdapter& adapter);

}  // namespace graft::formats
