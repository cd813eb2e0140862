#include "model/families/mixtures.h"

namespace graft::model::families {

void add_experts(const Settings& settings, Config& config, const std::string& prefix, const std::string& size_key) {
  // transformers takes any of these for another. The last that config.json has overrides a default under the first.
  std::string key = "num_experts";
  for (const char* alias : {"n_routed_experts", "num_local_experts"}) key = settings.has(alias) ? alias : key;
  MixtureConfig& mixture = config.mixture;
  mixture.experts = settings.size(key);
  mixture.chosen = settings.size("num_experts_per_tok");
  settings.require(mixture.experts <= 4096, key, "at most 4096");
  settings.require(mixture.chosen <= mixture.experts, "num_experts_per_tok", "at most the number of experts");
  mixture.router.name = prefix + "gate";
  mixture.experts_name = prefix + "experts";
  mixture.expert = {.intermediate = settings.size(size_key),
                    .nonlinearity = config.mlp.nonlinearity,
                    .gated = true,
                    .in = {"gate_proj", "up_proj"},
                    .out = "down_proj"};
  mixture.stacks = {mixture.experts_name + ".gate_up_proj", mixture.experts_name + ".down_proj"};
  keep_dense(config, [](int64_t) { return false; });
}

void read_load_balancing(const Settings& settings, Config& config) {
  config.mixture.balancing_weight = settings.get("router_aux_loss_coef", 0.001);
  config.mixture.balances = settings.get("output_router_logits", false);
}

void keep_dense(Config& config, const std::function<bool(int64_t block)>& is_dense) {
  for (int64_t block = 0; block < config.blocks; ++block) {
    config.parts[block].mlp = is_dense(block);
    config.parts[block].experts = !is_dense(block);
  }
}

void add_shared_expert(Config& config, const std::string& name, int64_t intermediate) {
  MlpConfig shared = config.mixture.expert;
  shared.intermediate = intermediate;
  for (std::string& module : shared.in) module.insert(0, name + ".");
  shared.out.insert(0, name + ".");
  config.mixture.shared = std::move(shared);
}

void keep_in_stacks(Config& config) {
  config.mixture.expert.in = {"gate_up_proj"};
  config.mixture.stacks.are_the_only_layout = true;
}

void adapt_experts_as_modules(Config& config) {
  config.mixture.adapted_as_modules = true;
  config.names.unadaptable = {".gate_proj", ".up_proj", ".down_proj"};
}

void read_grouped_routing(const Settings& settings, Config& config) {
  const MixtureConfig& mixture = config.mixture;
  RouterConfig& router = config.mixture.router;
  router.groups = settings.size("n_group", 1);
  router.chosen_groups = settings.size("topk_group", 1);
  router.normalizes = settings.get("norm_topk_prob", false);
  router.epsilon = 1e-20;
  router.scale = settings.get("routed_scaling_factor", 1.0);
  const int64_t in_group = mixture.experts / router.groups;
  settings.require(mixture.experts % router.groups == 0 && (router.groups == 1 || in_group >= router.ranking_experts),
                   "n_group", "a divisor of the number of experts that leaves at least two in a group");
  settings.require(router.chosen_groups <= router.groups && router.chosen_groups * in_group >= mixture.chosen,
                   "topk_group", "at most n_group, and enough to hold num_experts_per_tok experts");
}

void use_sigmoid_routing(Config& config) {
  RouterConfig& router = config.mixture.router;
  router.scores = RouterConfig::Scores::kSigmoid;
  router.choice_bias = router.name + ".e_score_correction_bias";
}

}  // namespace graft::model::families
