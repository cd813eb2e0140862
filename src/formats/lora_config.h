// adapter_config.json: which modules an adapter changes, and by how much.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/settings.h"

namespace graft::formats {

// A regular expression that must match a module's whole path.
class PathPattern {
 public:
  // Accepts the syntax that Python and ECMAScript share. Any other throws an InputError that opens with `place`.
  PathPattern(const std::string& expression, const std::string& place);
  bool matches(const std::string& path) const { return matches_(path); }

 private:
  std::function<bool(const std::string&)> matches_;
};

// Whether a target is a regular expression, and not a module's name.
inline bool is_regular_expression(const std::string& target) {
  return target.find_first_of("\\^$*+?()[]{}|") != std::string::npos;
}

// An entry of rank_pattern or alpha_pattern. Its key matches a whole path, or what follows any of its dots.
struct ModuleValue {
  ModuleValue(std::string expression, double number, const std::string& place);

  std::string key;
  double value;
  PathPattern pattern;
};

struct LoraConfig {
  int64_t rank = 16;
  double alpha = 32;
  std::vector<ModuleValue> rank_pattern, alpha_pattern;  // The first match overrides `rank` or `alpha`.
  float dropout = 0;
  bool rslora = false;
  bool dora = false;
  bool lora_bias = false;
  std::string bias = "none";  // Which of the base's own biases train: none, all or lora_only.

  // Whole module paths or their dot-delimited endings. "all-linear" is every projection in the blocks. Reading leaves
  // these two empty, since the tensors say what is adapted; they must be set again before writing.
  std::vector<std::string> targets = {"all-linear"};
  std::vector<std::string> target_parameters;  // Routers and stacked experts.

  std::vector<std::string> modules_to_save;               // Endings of the paths of modules that train whole.
  std::map<std::string, std::vector<int64_t>> token_ids;  // The key is a path's ending, or "" for the input embedding.
  bool ensure_weight_tying = false;

  int64_t rank_of(const std::string& module) const;
  double scale_of(const std::string& module) const;
  // Whether modules_to_save names this module or one of its parents.
  bool saves(const std::string& module) const;
  // Returns the token ids of a module's token_rows, if it has any.
  std::vector<int64_t> token_ids_of(const std::string& module, bool is_input_embedding) const;
};

// Refuses, by name, every setting that would change the result and isn't implemented.
LoraConfig read_lora_config(const Settings& settings);
// Leaves out the settings that are off, so that older PEFT and vLLM read it.
Json to_json(const LoraConfig& config);

}  // namespace graft::formats
