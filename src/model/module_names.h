// The names of a model's modules on disk, and the names that they get when transformers loads them.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace graft::model {

// Module paths as the checkpoint has them. An empty name means that there is no such module.
struct ModuleNames {
  std::string body;  // A checkpoint that was saved without its head lacks this prefix.
  std::string tokens, positions, blocks, final_norm, head;
  // These follow a block's prefix. An output norm comes just before the residual sum.
  std::string attention_norm, attention_output_norm, mlp_norm, mlp_output_norm;
  std::string block_scale;  // A constant tensor in each block, which multiplies the block's whole result.
  // The prefixes of tensors that Graft doesn't use, but that the model's own class needs, such as a vision tower's.
  std::vector<std::string> carried;

  // The endings of the linear modules and tables on which PEFT can't load an adapter in this family.
  std::vector<std::string> unadaptable;

  // Each of these pairs is some text and what replaces it, and the first that matches applies.
  using Renamings = std::vector<std::pair<std::string, std::string>>;
  // transformers renames some modules as it loads them, and PEFT goes by the new names.
  Renamings loaded_prefixes, loaded_parts;
  // These take the prefixes of a loaded model, or of a checkpoint that was saved in another layout, back to the usual.
  Renamings stored_prefixes;

  std::string loaded_name(const std::string& stored) const {
    std::string name = with_prefix_replaced(stored, loaded_prefixes);
    for (const auto& [part, loaded] : loaded_parts) {
      if (const size_t at = name.find(part); at != std::string::npos) return name.replace(at, part.size(), loaded);
    }
    return name;
  }
  std::string with_stored_prefix(const std::string& name) const { return with_prefix_replaced(name, stored_prefixes); }
  std::string stored_name(const std::string& loaded) const {
    std::string name = with_stored_prefix(loaded);
    for (const auto& [stored, part] : loaded_parts) {
      if (name.find(stored) != std::string::npos) return name;
      if (const size_t at = name.find(part); at != std::string::npos) return name.replace(at, part.size(), stored);
    }
    return name;
  }
  bool is_adaptable(const std::string& stored) const {
    return std::ranges::none_of(unadaptable, [&](const std::string& ending) { return stored.ends_with(ending); });
  }
  bool is_carried(const std::string& stored) const {
    return std::ranges::any_of(carried, [&](const std::string& prefix) { return stored.starts_with(prefix); });
  }

 private:
  static std::string with_prefix_replaced(std::string name, const Renamings& renamings) {
    for (const auto& [prefix, replacement] : renamings) {
      if (name.starts_with(prefix)) return name.replace(0, prefix.size(), replacement);
    }
    return name;
  }
};

}  // namespace graft::model
