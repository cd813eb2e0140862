#include "workflows/fine_tune/objective_spec.h"

#include <fmt/ranges.h>

#include <charconv>
#include <cmath>
#include <map>

#include "base/error.h"
#include "base/plural.h"
#include "base/spelling.h"

namespace graft::workflows {
namespace {

using train::GrpoSettings;
using train::PairSettings;

struct Traits {
  std::string_view name;
  data::RowKind rows;
  double lr;  // For LoRA.
  std::string_view headline;
  std::string_view options;  // Each has a space on both sides.

  bool uses(const std::string& option) const { return options.find(" " + option + " ") != std::string_view::npos; }
};

constexpr Traits kObjectives[] = {
    {"sft", data::RowKind::kAnswers, 2e-4, "", ""},
    {"dpo", data::RowKind::kPairs, 5e-5, "rewards/accuracies", " beta loss-type loss-weights label-smoothing "},
    {"kto", data::RowKind::kJudgedAnswers, 5e-5, "rewards/margins", " beta desirable-weight undesirable-weight "},
    {"orpo", data::RowKind::kPairsWithPrompts, 2e-4, "rewards/accuracies", " beta "},
    {"simpo", data::RowKind::kPairs, 5e-5, "rewards/accuracies", " beta label-smoothing simpo-gamma cpo-alpha "},
    {"distill", data::RowKind::kAnswersOrPrompts, 2e-4, "",
     " beta teacher kd-ratio temperature max-completion-length top-k top-p "},
    {"grpo", data::RowKind::kPrompts, 1e-4, "reward",
     " beta loss-type temperature max-completion-length top-k top-p reward reward-weights reward-timeout "
     "num-generations num-iterations epsilon epsilon-high scale-rewards importance-sampling-level "
     "mask-truncated-completions "}};

constexpr std::pair<std::string_view, PairSettings::Loss> kDpoLosses[] = {
    {"sigmoid", PairSettings::Loss::kSigmoid},
    {"robust", PairSettings::Loss::kRobust},
    {"hinge", PairSettings::Loss::kHinge},
    {"ipo", PairSettings::Loss::kIpo},
    {"sigmoid_norm", PairSettings::Loss::kSigmoidNorm},
    {"sft", PairSettings::Loss::kSft}};
constexpr std::pair<std::string_view, GrpoSettings::Loss> kGrpoLosses[] = {
    {"dapo", GrpoSettings::Loss::kDapo}, {"grpo", GrpoSettings::Loss::kGrpo}, {"dr_grpo", GrpoSettings::Loss::kDrGrpo}};

const Traits& traits_of(std::string_view name) {
  return *std::ranges::find(kObjectives, name.empty() ? "sft" : name, &Traits::name);
}

template <class Table>
auto loss_named(const Table& table, const std::string& loss, const std::string& objective) {
  const auto found = std::ranges::find(table, loss, [](const auto& entry) { return entry.first; });
  if (found != std::end(table)) return found->second;
  throw InputError("{} is not for {}, which has {}", spell("loss-type", loss), spell("objective", objective),
                   fmt::join(std::views::keys(table), ", "));
}

template <class Value>
Value resolved(std::optional<Value>& option, std::type_identity_t<Value> usual) {
  return option.emplace(option.value_or(usual));
}

std::string resolved(std::string& option, const char* usual) { return option = option.empty() ? usual : option; }

PairSettings dpo_settings(ObjectiveSpec& spec) {
  if (spec.loss_types.empty()) spec.loss_types = {"sigmoid"};
  const std::vector<double> weights =
      parse_weights(spec.loss_weights, "loss-weights", spec.loss_types.size(), "loss-type");
  PairSettings settings{
      .terms = {}, .beta = resolved(spec.beta, 0.1), .label_smoothing = resolved(spec.label_smoothing, 0)};
  for (size_t i = 0; i < weights.size(); ++i)
    settings.terms.push_back({loss_named(kDpoLosses, spec.loss_types[i], spec.name), weights[i]});
  const auto smooths = [](const std::string& loss) { return loss == "sigmoid" || loss == "robust"; };
  if (settings.label_smoothing > 0 && std::ranges::none_of(spec.loss_types, smooths))
    throw InputError("{} is for the loss types sigmoid and robust; leave it out", spell("label-smoothing"));
  return settings;
}

void resolve_sampling(ObjectiveSpec& spec) {
  resolved(spec.max_completion_length, 512);
  resolved(spec.temperature, 1);
  resolved(spec.top_k, 0);
  resolved(spec.top_p, 1);
}

GrpoSettings grpo_settings(ObjectiveSpec& spec) {
  if (spec.loss_types.empty()) spec.loss_types = {"dapo"};
  if (spec.loss_types.size() > 1) throw InputError("{} takes one {}", spell("objective", "grpo"), spell("loss-type"));
  parse_weights(spec.reward_weights, "reward-weights", spec.rewards.size(), "reward");
  resolve_sampling(spec);
  resolved(spec.reward_timeout, 300);
  resolved(spec.num_generations, 8);
  resolved(spec.num_iterations, 1);
  resolved(spec.scale_rewards, "group");
  resolved(spec.mask_truncated_completions, false);
  const double epsilon = resolved(spec.epsilon, 0.2);
  return {.loss = loss_named(kGrpoLosses, spec.loss_types[0], spec.name),
          .beta = resolved(spec.beta, 0),
          .epsilon_low = epsilon,
          .epsilon_high = spec.epsilon_high.value_or(epsilon),
          .ratio_of_sequences = resolved(spec.importance_sampling_level, "token") == "sequence",
          .temperature = *spec.temperature,
          .max_completion_length = *spec.max_completion_length};
}

}  // namespace

std::vector<double> parse_weights(const std::vector<std::string>& words, std::string_view option, size_t count,
                                  std::string_view of) {
  if (!words.empty() && words.size() != count) {
    throw InputError("{} has {}, but {} has {}; give one for each", spell(option), counted(words.size(), "value"),
                     spell(of), count);
  }
  std::vector<double> weights(count, 1);
  for (size_t i = 0; i < words.size(); ++i) {
    const char* end = words[i].data() + words[i].size();
    const auto [stop, error] = std::from_chars(words[i].data(), end, weights[i]);
    if (stop != end || error != std::errc() || !std::isfinite(weights[i]))
      throw InputError("{}: '{}' is not a number", spell(option), words[i]);
  }
  return weights;
}

void ObjectiveSpec::declare_name(Options& options) {
  Option option{.name = "objective",
                .target = &name,
                .help = "What to learn from: answers, preferences, a teacher or rewards (default: sft)"};
  for (const Traits& objective : kObjectives) option.choices.emplace_back(objective.name);
  options.push_back(std::move(option));
}

void ObjectiveSpec::declare(Options& options) {
  declare_name(options);
  // clang-format off
  options.insert(options.end(), {
      {.name = "beta", .target = &beta,
       .help = "dpo, kto, orpo: 0.1. simpo: 2. grpo: the KL penalty, 0. distill: 0 is forward KL and 1 is reverse; 0.5, or 1 on prompts alone",
       .placeholder = "X"},
      {.name = "loss-type", .target = &loss_types,
       .help = "dpo: a sum of sigmoid (the default), robust, hinge, ipo, sigmoid_norm and sft. grpo: dapo (the default), grpo or dr_grpo",
       .placeholder = "NAME"},
      {.name = "loss-weights", .target = &loss_weights, .help = "dpo: each loss type's weight (default: 1)", .placeholder = "W"},
      {.name = "label-smoothing", .target = &label_smoothing,
       .help = "dpo, simpo: the share of pairs that are taken to be the wrong way round (default: 0)", .placeholder = "P",
       .below = 0.5},
      {.name = "simpo-gamma", .target = &simpo_gamma, .help = "simpo: the margin (default: 0.5)", .placeholder = "X"},
      {.name = "cpo-alpha", .target = &cpo_alpha,
       .help = "simpo: the weight of the chosen answers' cross-entropy (default: 0)", .placeholder = "X"},
      {.name = "desirable-weight", .target = &desirable_weight, .help = "kto: the weight of a good answer (default: 1)",
       .placeholder = "X"},
      {.name = "undesirable-weight", .target = &undesirable_weight, .help = "kto: the weight of a bad answer (default: 1)",
       .placeholder = "X"},

      {.name = "teacher", .target = &teacher, .help = "distill: a model or a run that has the student's tokenizer",
       .placeholder = "MODEL", .affects_result = false},
      {.name = "kd-ratio", .target = &kd_ratio,
       .help = "distill: the divergence's share of the loss; the rest is the answers' cross-entropy (default: 1)",
       .placeholder = "X"},

      {.name = "max-completion-length", .target = &max_completion_length,
       .help = "grpo, distill: the most tokens to sample after a prompt (default: 512)", .placeholder = "N", .least = 1,
       .below = 1 << 24},
      {.name = "temperature", .target = &temperature,
       .help = "grpo, distill: divides the logits, in sampling and in the loss (default: 1)", .placeholder = "X", .least = 1e-4},
      {.name = "top-k", .target = &top_k, .help = "grpo, distill: sample among this many tokens (default: 0, which is all)",
       .placeholder = "N"},
      {.name = "top-p", .target = &top_p, .help = "grpo, distill: sample within this much probability (default: 1)",
       .placeholder = "P", .least = 1e-9},

      {.name = "reward", .target = &rewards,
       .help = "grpo: exact, number, regex:PATTERN, json-schema:FILE or FILE.py:FUNCTION. Several are summed",
       .placeholder = "REWARD"},
      {.name = "reward-weights", .target = &reward_weights, .help = "grpo: each reward's weight (default: 1)", .placeholder = "W"},
      {.name = "reward-timeout", .target = &reward_timeout,
       .help = "grpo: the seconds that a step's rewards may take (default: 300)", .placeholder = "S", .least = 1e-3,
       .below = 1e6, .affects_result = false},
      {.name = "num-generations", .target = &num_generations, .help = "grpo: completions of each prompt (default: 8)",
       .placeholder = "N", .least = 2, .below = 1 << 16},
      {.name = "num-iterations", .target = &num_iterations,
       .help = "grpo: steps to take on each batch of completions (default: 1)", .placeholder = "N", .least = 1, .below = 1000},
      {.name = "epsilon", .target = &epsilon,
       .help = "grpo: how far those steps may move a probability's ratio from 1 (default: 0.2)", .placeholder = "X"},
      {.name = "epsilon-high", .target = &epsilon_high, .help = "grpo: the same, upwards, if it differs", .placeholder = "X"},
      {.name = "scale-rewards", .target = &scale_rewards,
       .help = "grpo: whose standard deviation divides the advantages (default: group)", .choices = {"group", "batch", "none"}},
      {.name = "importance-sampling-level", .target = &importance_sampling_level,
       .help = "grpo: what has a ratio of its own (default: token)", .choices = {"token", "sequence"}},
      {.name = "mask-truncated-completions", .target = &mask_truncated_completions,
       .help = "grpo: don't train on completions that reached the length limit"}});
  // clang-format on
}

std::vector<Precedence> ObjectiveSpec::precedences() {
  ObjectiveSpec unused;
  Options options;
  unused.declare(options);
  std::vector<Precedence> all;
  for (const Traits& objective : kObjectives) {
    all.push_back({fmt::format("objective={}", objective.name)});
    for (const Option& option : options | std::views::drop(1)) {
      if (!objective.uses(option.name)) all.back().cancelled_keys.push_back(option.name);
    }
  }
  return all;
}

data::RowKind ObjectiveSpec::row_kind() const { return traits_of(name).rows; }

double ObjectiveSpec::usual_lr(bool full) const {
  constexpr double kLoraToFull = 20;
  return traits_of(name).lr / (full && !is_supervised() ? kLoraToFull : 1);
}

std::string ObjectiveSpec::headline() const { return std::string(traits_of(name).headline); }

void ObjectiveSpec::check() const {
  ObjectiveSpec copy = *this;
  Options options;
  copy.declare(options);
  for (const Option& option : options | std::views::drop(1)) {
    if (option.value().is_null() || traits_of(name).uses(option.name)) continue;
    std::vector<std::string_view> users;
    for (const Traits& objective : kObjectives) {
      if (objective.uses(option.name)) users.push_back(objective.name);
    }
    throw InputError("{} is for {}; give that, or leave it out", spell(option.name),
                     spell("objective", fmt::to_string(fmt::join(users, "|"))));
  }
  if (name == "distill" && teacher.empty()) throw InputError("{} needs {}", spell("objective", name), spell("teacher"));
  if (name == "grpo" && rewards.empty()) {
    throw InputError("{} needs {}: exact, number, regex:PATTERN, json-schema:FILE or FILE.py:FUNCTION",
                     spell("objective", name), spell("reward"));
  }
  const auto at_most_one = [](const char* option, const std::optional<double>& value) {
    if (value > 1) throw InputError("{}: must be from 0 to 1", spell(option, *value));
  };
  at_most_one("top-p", top_p);
  at_most_one("kd-ratio", kd_ratio);
  if (name == "distill") at_most_one("beta", beta);
  if (data::is_preference(row_kind()) && beta == 0)
    throw InputError("{}: the preferences would have no effect; give a value above 0", spell("beta", 0));
  copy.resolve(/*has_answers=*/true, INT32_MAX);
}

train::ObjectiveSettings ObjectiveSpec::resolve(bool has_answers, int64_t max_length) {
  using enum PairSettings::Loss;
  if (name == "dpo") return dpo_settings(*this);
  if (name == "grpo") return grpo_settings(*this);
  if (name == "orpo")
    return PairSettings{.terms = {{kOrpo}, {kSft}}, .has_reference = false, .beta = resolved(beta, 0.1)};
  if (name == "simpo") {
    return PairSettings{.terms = {{kSimpo}, {kSft, resolved(cpo_alpha, 0)}},
                        .has_reference = false,
                        .beta = resolved(beta, 2),
                        .label_smoothing = resolved(label_smoothing, 0),
                        .margin = resolved(simpo_gamma, 0.5)};
  }
  if (name == "kto")
    return train::KtoSettings{resolved(beta, 0.1), resolved(desirable_weight, 1), resolved(undesirable_weight, 1),
                              max_length};
  if (name == "distill") {
    resolve_sampling(*this);
    return train::DistillationSettings{resolved(beta, has_answers ? 0.5 : 1), *temperature, resolved(kd_ratio, 1)};
  }
  name.clear();
  return train::SupervisedSettings();
}

}  // namespace graft::workflows
