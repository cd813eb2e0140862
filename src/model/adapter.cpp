#include "model/adapter.h"

#include <fmt/ranges.h>

#include <set>

#include "base/random.h"

namespace graft::model {
namespace {

std::string last_name(const std::string& path) { return path.substr(path.rfind('.') + 1); }

bool matches(const std::string& target, const std::string& path) {
  return target == "all-linear" || path == target || path.ends_with("." + target);
}

Tensor uniform_matrix(int64_t rows, int64_t columns, uint64_t key) {
  Tensor matrix = at::empty({rows, columns}, at::kFloat);
  auto* values = matrix.data_ptr<float>();
  const float bound = 1 / std::sqrt(static_cast<float>(columns));
  for (int64_t i = 0; i < rows * columns; ++i) values[i] = (2 * uniform(derive(key, i)) - 1) * bound;
  return matrix;
}

}  // namespace

void start_adapter(Decoder& decoder, const formats::LoraConfig& config, uint64_t seed) {
  const std::vector<Projection*> projections = decoder.projections();
  for (const std::string& target : config.targets) {
    if (std::ranges::any_of(projections, [&](const Projection* each) { return matches(target, each->name); })) continue;
    std::set<std::string> names;
    for (const Projection* projection : projections) names.insert(last_name(projection->name));
    throw InputError("--lora-targets: '{}' matches no projection in this model's blocks; use all-linear, or any of {}",
                     target, fmt::join(names, ", "));
  }
  for (Projection* projection : projections) {
    if (std::ranges::none_of(config.targets,
                             [&](const std::string& target) { return matches(target, projection->name); }))
      continue;
    projection->adapter = {uniform_matrix(config.rank, projection->weight.in, derive(seed, projection->name)),
                           at::zeros({projection->weight.out, config.rank}, at::kFloat), config.scale(), config.dropout,
                           config.dora};
  }
}

void load_adapter(Decoder& decoder, formats::PeftAdapter adapter) {
  const formats::LoraConfig& config = adapter.config;
  const auto take = [&](const std::string& name, at::IntArrayRef shape) {
    const Tensor tensor = formats::take_tensor(adapter.tensors, name, shape, adapter.place);
    if (!tensor.isfinite().all().item<bool>())
      throw InputError("{}: tensor {} holds NaN or infinity", adapter.place, name);
    return tensor.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  };
  if (adapter.tensors.empty()) throw InputError("{}: holds no tensors", adapter.place);
  for (Projection* projection : decoder.projections()) {
    const formats::PeftNames names(projection->name);
    if (!adapter.tensors.contains(names.a)) continue;
    const ops::Weight& weight = projection->weight;
    projection->adapter = {take(names.a, {config.rank, weight.in}),
                           take(names.b, {weight.out, config.rank}),
                           config.scale(),
                           config.dropout,
                           config.dora,
                           config.dora ? take(names.magnitude, {weight.out}) : Tensor()};
  }
  if (!adapter.tensors.empty()) {
    throw InputError(
        "{}: tensor {} can't be applied: only LoRA and DoRA on the projections in this model's blocks can. Is this the "
        "adapter's base model?",
        adapter.place, adapter.tensors.begin()->first);
  }
}

std::vector<Parameter> adapter_parameters(Decoder& decoder) {
  std::vector<Parameter> all;
  for (Projection* projection : decoder.projections()) {
    if (!projection->adapter) continue;
    const formats::PeftNames names(projection->name);
    all.push_back({names.a, &projection->adapter->a, true});
    all.push_back({names.b, &projection->adapter->b, true});
    // It is neither a bias nor a norm's gain, so transformers' Trainer decays it too.
    if (projection->adapter->magnitude.defined())
      all.push_back({names.magnitude, &projection->adapter->magnitude, true});
  }
  return all;
}

std::vector<std::string> adapter_targets(Decoder& decoder) {
  std::set<std::string> left_out;
  for (const Projection* projection : decoder.projections()) {
    if (!projection->adapter) left_out.insert(last_name(projection->name));
  }
  std::set<std::string> targets;
  for (const Projection* projection : decoder.projections()) {
    const std::string name = last_name(projection->name);
    if (projection->adapter) targets.insert(left_out.contains(name) ? projection->name : name);
  }
  return {targets.begin(), targets.end()};
}

}  // namespace graft::model
