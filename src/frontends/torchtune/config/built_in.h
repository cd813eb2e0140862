// The recipes, and the configs that come with them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"

namespace graft::torchtune {

enum class Learning { kSupervised, kDpo, kDistillation };

struct RecipeKind {
  std::string_view name;
  std::string_view class_name;  // torchtune's first log line names the recipe's Python class.
  bool full = false;
  bool distributed = false;
  Learning learning = Learning::kSupervised;
};

inline constexpr RecipeKind kRecipes[] = {
    {"full_finetune_single_device", "FullFinetuneRecipeSingleDevice", true, false},
    {"full_finetune_distributed", "FullFinetuneRecipeDistributed", true, true},
    {"lora_finetune_single_device", "LoRAFinetuneRecipeSingleDevice", false, false},
    {"lora_finetune_distributed", "LoRAFinetuneRecipeDistributed", false, true},
    {"lora_dpo_single_device", "LoRADPORecipeSingleDevice", false, false, Learning::kDpo},
    {"lora_dpo_distributed", "LoRADPORecipeDistributed", false, true, Learning::kDpo},
    {"full_dpo_distributed", "FullDPORecipeDistributed", true, true, Learning::kDpo},
    {"knowledge_distillation_single_device", "KDRecipeSingleDevice", false, false, Learning::kDistillation},
    {"knowledge_distillation_distributed", "KDRecipeDistributed", false, true, Learning::kDistillation}};

const RecipeKind* find_recipe(std::string_view name);  // Null if there is none.
std::vector<std::string> built_in_names(const RecipeKind& recipe);
std::optional<Json> built_in_config(std::string_view name);

}  // namespace graft::torchtune
