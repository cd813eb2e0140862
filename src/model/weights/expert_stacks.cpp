#include "model/weights/expert_stacks.h"

namespace graft::model {
namespace {

// A stack's name, and the endings that each expert's modules give the same values.
struct Stack {
  std::string name;
  std::string experts;  // The prefix of the experts' modules, up to their index.
  std::vector<std::string> modules;
  std::string tensor;

  std::string name_for(int64_t expert, size_t module) const {
    return fmt::format("{}{}.{}.{}", experts, expert, modules[module], tensor);
  }
};

std::vector<Stack> possible_stacks(const Config& config) {
  // What follows a stack's name, and the tensor of a module that it stands for.
  constexpr std::pair<const char*, const char*> kTensors[] = {{"", "weight"},
                                                              {"_bias", "bias"},
                                                              {"_scale_inv", "weight_scale_inv"},
                                                              {"_activation_scale", "activation_scale"},
                                                              {"_blocks", "weight_blocks"},
                                                              {"_scales", "weight_scales"}};
  const MixtureConfig& mixture = config.mixture;
  std::vector<Stack> stacks;
  for (int64_t block = 0; block < config.blocks; ++block) {
    if (!config.parts[block].experts) continue;
    const std::string prefix = fmt::format("{}.{}.", config.names.blocks, block);
    const std::string experts = prefix + mixture.experts_name + ".";
    for (const auto& [suffix, tensor] : kTensors) {
      stacks.push_back({prefix + mixture.stacks.in + suffix, experts, mixture.expert.in, tensor});
      stacks.push_back({prefix + mixture.stacks.out + suffix, experts, {mixture.expert.out}, tensor});
    }
  }
  return stacks;
}

}  // namespace

void unstack_experts(formats::NamedTensors& tensors, const Config& config) {
  const int64_t experts = config.mixture.experts;
  for (const Stack& stack : possible_stacks(config)) {
    const auto found = tensors.find(stack.name);
    if (found == tensors.end() || found->second.dim() == 0 || found->second.size(0) != experts) continue;
    const Tensor whole = std::move(tensors.extract(found).mapped());
    for (int64_t expert = 0; expert < experts; ++expert) {
      // Gate and up share a scale that is for the whole of their matrix.
      const Tensor own = whole[expert];
      const std::vector<Tensor> parts =
          own.numel() == 1 ? std::vector(stack.modules.size(), own) : own.tensor_split(std::ssize(stack.modules));
      for (size_t i = 0; i < parts.size(); ++i) tensors[stack.name_for(expert, i)] = parts[i];
    }
  }
}

std::vector<formats::PlannedTensor> in_saved_layout(std::vector<formats::PlannedTensor> tensors, const Config& config) {
  if (!config.mixture.stacks.are_the_only_layout) return tensors;
  std::map<std::string, formats::PlannedTensor> by_name;
  for (formats::PlannedTensor& tensor : tensors) by_name.emplace(std::string(tensor.name), std::move(tensor));
  std::vector<formats::PlannedTensor> saved;
  for (const Stack& stack : possible_stacks(config)) {
    TORCH_INTERNAL_ASSERT(stack.modules.size() == 1);
    if (!by_name.contains(stack.name_for(0, 0))) continue;
    std::vector<formats::PlannedTensor> parts;
    parts.reserve(config.mixture.experts);
    for (int64_t expert = 0; expert < config.mixture.experts; ++expert)
      parts.push_back(std::move(by_name.extract(stack.name_for(expert, 0)).mapped()));
    std::vector<int64_t> shape = parts[0].shape;
    shape.insert(shape.begin(), std::ssize(parts));
    saved.push_back({stack.name, shape, parts[0].type, [parts, shape] {
                       Tensor whole = at::empty(shape, parts[0].type);
                       for (int64_t expert = 0; expert < shape[0]; ++expert)
                         whole[expert].copy_(parts[expert].compute());
                       return whole;
                     }});
  }
  for (auto& [name, tensor] : by_name) saved.push_back(std::move(tensor));
  return saved;
}

}  // namespace graft::model
