// What the families that have mixtures of experts share.
#pragma once

#include "model/families/common.h"

namespace graft::model::families {

// Reads the number of experts and how many a token chooses, and puts experts in place of every block's MLP. They are
// gated MLPs like the model's own, `size_key` wide, under the names that most families have: <prefix>.gate for the
// router, and <prefix>.experts.N.gate_proj and so on.
void add_experts(const Settings& settings, Config& config, const std::string& prefix, const std::string& size_key);

void read_load_balancing(const Settings& settings, Config& config);

// Gives these blocks their MLP back.
void keep_dense(Config& config, const std::function<bool(int64_t block)>& is_dense);

// Adds an expert that every token goes to, whose modules are named as the others' are, after "<name>.".
void add_shared_expert(Config& config, const std::string& name, int64_t intermediate);

// For a family whose experts transformers reads only as stacks. An expert's gate and up are then one module.
void keep_in_stacks(Config& config);

// For the families whose experts were modules in transformers 4. PEFT turns every target that is named like an expert's
// module into the stack, so no other module of that name can be adapted.
void adapt_experts_as_modules(Config& config);

// Reads DeepSeek's keys for groups of experts, and for the normalisation and the scale of their weights.
void read_grouped_routing(const Settings& settings, Config& config);

// DeepSeek-V3's router, which others have adopted: sigmoid scores, and a bias that affects only the choice.
void use_sigmoid_routing(Config& config);

}  // namespace graft::model::families
