// The places in a decoder that can take a low-rank update, under the names that PEFT has for them.
#pragma once

#include "formats/lora_config.h"
#include "model/layers/decoder.h"

namespace graft::model {

struct Site {
  // transformers 5 holds a router and stacked experts as bare parameters, which PEFT's target_parameters reach.
  enum class Kind { kLinear, kHead, kEmbedding, kRouter, kExpertsIn, kExpertsOut };

  Kind kind;
  std::string key;   // Its key in Adapter::low_ranks.
  std::string path;  // Targets and patterns are matched with this.
  int64_t in, out;
  int64_t block = -1;
  Partition partition;
  int64_t copies = 1;                // For a stack, the number of experts.
  std::vector<std::string> aliases;  // Its names in the checkpoint, by which a target may also choose it.
  bool needs_own_name = false;  // Neither all-linear nor a pattern chooses it: see MixtureConfig::adapted_as_modules.

  bool is_parameter() const { return kind >= Kind::kRouter; }
  bool is_stack() const { return kind >= Kind::kExpertsIn; }
};

// The adapter matters only if it has grown the tables.
std::vector<Site> sites_of(const Decoder& decoder, const Adapter& adapter = no_adapter());

// The module whose tensors hold the update of sites[index] in PEFT's file, which depends on what else is adapted.
std::string module_of(const std::vector<Site>& sites, size_t index, const Adapter& adapter);

// The sites that config.targets choose. A target is a name, the ending of one, "all-linear" or a regular expression,
// and one that matches nothing is an InputError. `blocks` may be empty, for all of them.
std::vector<Site> choose_sites(const Decoder& decoder, const formats::LoraConfig& config,
                               std::span<const int64_t> blocks);

// Sets the shortest targets and target_parameters that name exactly the sites that the adapter updates.
void name_adapted_sites(const Decoder& decoder, const Adapter& adapter, formats::LoraConfig& config);

}  // namespace graft::model
