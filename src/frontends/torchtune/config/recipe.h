// What a config asks for, checked. Reading one touches no file.
#pragma once

#include <map>

#include "data/shapes/ignored_columns.h"
#include "frontends/torchtune/config/built_in.h"
#include "frontends/torchtune/config/yaml.h"
#include "train/objectives/settings.h"

namespace graft::torchtune {

enum class Family { kLlama, kQwen };

struct LoraSettings {
  std::vector<std::string> targets;  // By their Hugging Face names.
  int64_t rank = 0;
  double alpha = 0;
  double dropout = 0;
  bool dora = false;
  bool quantized = false;
};

struct TokenizerSettings {
  Family family = Family::kLlama;
  fs::path path, merges_file, special_tokens_path;
  std::optional<int64_t> max_seq_len;
};

// The arguments of Hugging Face's load_dataset.
struct DataSource {
  std::string key;  // "dataset" or "dataset.1", for messages.
  std::string source, data_dir, name, revision;
  std::string split;                                           // With any slices: "train[:95%]".
  std::map<std::string, std::vector<std::string>> data_files;  // By split.
};

struct DatasetSettings {
  enum class Kind { kInstruct, kAlpaca, kShareGpt, kOpenAi };

  Kind kind = Kind::kInstruct;
  DataSource source;
  std::map<std::string, std::string> columns;  // The file's names for instruction, input, output or messages.
  // In a preference data set, the columns above give the chosen answer, and this one holds the rejected answer.
  std::string rejected_column;
  // With a column_map the user has chosen the columns, and no other is read or asked about, as in torchtune.
  bool has_column_map = false;
  data::IgnoredColumns ignored;
  std::optional<std::string> system_prompt;
  bool train_on_input = false;
  bool packed = false;

  bool is_chat() const { return kind == Kind::kShareGpt || kind == Kind::kOpenAi; }
};

struct OptimizerSettings {
  double lr = 0;
  double weight_decay = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 0;
  double clip = 0;  // 0 turns clipping off.
  int64_t warmup_steps = 0;
  double cycles = 0;  // The cosine's cycles. With 0, the rate is constant.
};

struct Recipe {
  RecipeKind kind;
  // These two are for showing and saving, and have no secrets.
  Json given;                        // The config after the overrides, with its interpolations unresolved.
  Json used;                         // The resolved config, without the keys that nothing reads.
  std::vector<std::string> notices;  // Warnings about what Graft does differently from torchtune.

  Family family = Family::kLlama;
  std::optional<LoraSettings> lora;
  fs::path checkpoint_dir;
  std::vector<std::string> checkpoint_files;
  TokenizerSettings tokenizer;

  train::ObjectiveSettings objective;
  fs::path consulted_dir;  // The teacher's folder, or that of full DPO's reference.

  std::vector<DatasetSettings> datasets, validation;
  int64_t batch_size = 1;  // Counts the samples on one rank.
  int64_t accumulation = 1;
  int64_t epochs = 1;
  std::optional<int64_t> max_steps_per_epoch, validate_every, save_every;
  bool shuffle = true;
  int64_t seed = 0;
  OptimizerSettings optimizer;

  bool wants_gpu = false;
  bool fp32 = false;
  int64_t tensor_parallel_size = 1;
  bool fully_sharded = false;

  fs::path output_dir;
  fs::path epochs_dir;  // checkpointer.output_dir
  bool resume = false;
  bool adapter_only = false;
  std::optional<fs::path> log_dir;  // Without it, lines go to standard output.
  std::optional<std::string> log_name;
  int64_t log_every = 1;
};

// Refuses, by name, every key that would change the result and isn't implemented. `file` is the config
// before its overrides.
Recipe read_recipe(const RecipeKind& kind, const Json& config, const YamlMapping& file);

}  // namespace graft::torchtune
