// The places in a decoder that can take a low-rank adapter, under the names that PEFT has for them.
#pragma once

#include "formats/lora_config.h"
#include "model/decoder.h"

namespace graft::model {

struct Site {
  // transformers 5 holds Mixtral's router and stacked experts as bare parameters, which PEFT's target_parameters reach.
  enum class Kind { kLinear, kHead, kEmbedding, kRouter, kExpertsIn, kExpertsOut };

  Kind kind;
  std::string path;  // What targets and patterns are matched with.
  std::optional<LowRank>* adapter;
  int64_t in, out;
  int64_t block = -1;
  int64_t copies = 1;  // The experts, whose adapters are stacked.
  Cut cut;

  bool is_parameter() const { return kind >= Kind::kRouter; }
};

std::vector<Site> sites_of(Decoder& decoder);

// The module whose tensors hold the adapter of sites[index], which depends on what else is adapted.
std::string module_of(const std::vector<Site>& sites, size_t index);

// A checkpoint's name for a module or a parameter, as transformers renames it on loading.
std::string loaded_name(std::string name);

// Which sites config.targets choose: names and their endings, "all-linear", or one regular expression. `blocks` may be
// empty for all. A target that matches nothing is an InputError.
std::vector<Site> choose_sites(Decoder& decoder, const formats::LoraConfig& config, std::span<const int64_t> blocks);

// Sets the shortest targets and target_parameters that name just the sites that have an adapter.
void name_adapted_sites(Decoder& decoder, formats::LoraConfig& config);

}  // namespace graft::model
