#include <fmt/ranges.h>

#include <numeric>

#include "base/log.h"
#include "base/random.h"
#include "base/spelling.h"
#include "parallel/broadcast.h"
#include "text/detokenizer.h"
#include "workflows/rollouts/advantages.h"
#include "workflows/rollouts/rewards.h"
#include "workflows/rollouts/sampled_rows.h"

namespace graft::workflows {
namespace {

constexpr int64_t kValidatedAtOnce = 128;

// A reward that compares answers leaves out the rows that have none, but some reward must apply to each row.
void check_rows_can_be_judged(const std::vector<Reward>& rewards, const data::Dataset& dataset) {
  std::vector<bool> is_used(rewards.size(), dataset.examples.empty());
  const auto refuse = [&](const std::string& place, const Reward& reward) {
    throw InputError("{}: has no answer for {} to compare with; name its column with {}", place,
                     spell("reward", reward.name), spell("columns", "completion=COLUMN"));
  };
  for (size_t row = 0; row < dataset.reward_inputs.size(); ++row) {
    const auto inputs = data::RewardInputs::parse(dataset.reward_inputs[row]);
    bool is_judged = false;
    for (size_t i = 0; i < rewards.size(); ++i) {
      if (!rewards[i].applies || rewards[i].applies(inputs)) is_used[i] = is_judged = true;
    }
    if (!is_judged) refuse(dataset.places()[row], rewards[0]);
  }
  for (size_t i = 0; i < rewards.size(); ++i) {
    if (!is_used[i]) refuse(dataset.places()[0], rewards[i]);
  }
}

// Some rows' completions and their rewards.
struct Judged {
  std::vector<data::Example> prompts;
  std::vector<Completion> completions;
  std::vector<OptionalValues> by_reward;
  OptionalValues totals;  // The weighted sums. One is empty if no reward applied.
  train::Metrics logged;  // By the reward functions themselves.
  Json shown;             // The first row's prompt and completions. Only rank 0 has it.
};

class GroupRollouts {
 public:
  GroupRollouts(const SamplingSettings& sampling, const FineTuneSpec& spec, std::shared_ptr<const TrainingData> data,
                text::Tokenizer tokenizer, int64_t steps, const parallel::Group& all)
      : sampler_(sampling),
        spec_(spec.objective),
        weights_(parse_weights(spec_.reward_weights, "reward-weights", spec_.rewards.size(), "reward")),
        seed_(spec.seed),
        steps_(steps),
        data_(std::move(data)),
        tokenizer_(std::move(tokenizer)) {
    // Only rank 0 calls the rewards, on the whole step, so a function sees the same lists under any number of ranks.
    if (all.rank() > 0) return;
    rewards_ = load_rewards(spec_.rewards, spec_.reward_timeout.value());
    for (const data::Dataset* dataset : {&data_->training, &data_->validation})
      check_rows_can_be_judged(rewards_, *dataset);
  }

  train::StepRows step_rows(const train::Trainer& trainer, int64_t step, train::StepRows prompts) {
    if (const int64_t number = (step - 1) / spec_.num_iterations.value(); number != sampled_number_) {
      const std::vector<int64_t> rows = data_->rows_of(step);
      take(judge(trainer, data_->training, rows, derive(derive(seed_, "rollouts"), number),
                 spec_.num_generations.value(), step - 1),
           step);
      sampled_number_ = number;
    }
    prompts.examples = groups_;
    prompts.rollouts = rollouts_;
    return prompts;
  }

  // Each prompt gets one completion, with the same draws every time. The loss is minus their mean reward.
  train::Evaluation validate(const train::Trainer& trainer, int64_t step, const train::SignalCheck& own_signal) {
    Judged all;
    const int64_t count = std::ssize(data_->validation.examples);
    for (int64_t first = 0; first < count; first += kValidatedAtOnce) {
      if (const int signal = trainer.agree_on_signal(own_signal()); signal != 0) return {.signal = signal};
      std::vector<int64_t> rows(std::min(kValidatedAtOnce, count - first));
      std::iota(rows.begin(), rows.end(), first);
      const Judged part = judge(trainer, data_->validation, rows, derive(derive(seed_, "validation"), first), 1, step);
      std::ranges::copy(part.completions, std::back_inserter(all.completions));
      std::ranges::copy(part.totals, std::back_inserter(all.totals));
      all.by_reward.resize(weights_.size());
      for (size_t i = 0; i < weights_.size(); ++i)
        std::ranges::copy(part.by_reward[i], std::back_inserter(all.by_reward[i]));
    }
    return {.loss = 0.0 - Spread(all.totals).mean, .metrics = metrics_of(all)};
  }

  Json take_shown() { return std::exchange(shown_, {}); }

 private:
  std::string text_of(const Completion& completion) const {
    std::vector<int32_t> ids = completion.ids;
    if (!completion.is_truncated) ids.pop_back();
    std::erase_if(ids, [&](int32_t id) { return id >= tokenizer_.size() || tokenizer_.is_special(id); });
    return text::with_valid_utf8(tokenizer_.decode(ids));
  }

  // Runs on rank 0. Returns what all the ranks need: each reward's name, values and metrics, or else an error.
  Json call_rewards(const data::Dataset& dataset, const std::vector<int64_t>& rows, int64_t steps_done,
                    Judged& judged) const {
    const std::chrono::duration<double> patience(spec_.reward_timeout.value());
    RewardQuery query{
        .steps_done = steps_done,
        .steps = steps_,
        .deadline = std::chrono::steady_clock::now() + std::chrono::duration_cast<std::chrono::milliseconds>(patience)};
    for (const int64_t row : rows) query.rows.push_back(data::RewardInputs::parse(dataset.reward_inputs[row]));
    for (const Completion& completion : judged.completions) {
      query.texts.push_back(text_of(completion));
      query.ids.push_back(completion.ids);
    }
    judged.shown = {{"row", fs::path(dataset.places()[rows[0]]).filename()}, {"prompt", query.rows[0].prompt}};
    Json& shown = judged.shown["completions"];
    for (size_t i = 0; i < query.texts.size() / rows.size(); ++i) shown.push_back({{"text", query.texts[i]}});

    Json results = Json::array();
    for (const Reward& reward : rewards_) {
      try {
        const RewardValues scored = reward.score(query);
        Json values = Json::array();
        for (const std::optional<double>& value : scored.values) values.push_back(value ? Json(*value) : Json());
        for (size_t i = 0; i < shown.size(); ++i) {
          shown[i]["rewards"][reward.name] = values[i];
          for (const auto& [column, each] : scored.extra_columns.items()) shown[i]["extra"][column] = each[i];
        }
        results.push_back({{"name", reward.name}, {"values", values}, {"metrics", scored.metrics}});
      } catch (const RewardFailure& failure) {
        std::vector<std::string> places;
        for (const int64_t row : failure.row ? std::vector{rows[*failure.row]} : rows)
          places.push_back(dataset.places()[row]);
        return {{"error",
                 fmt::format("the reward {} failed on {}: {}", reward.name, fmt::join(places, ", "), failure.what())}};
      }
    }
    return results;
  }

  Judged judge(const train::Trainer& trainer, const data::Dataset& dataset, const std::vector<int64_t>& rows,
               uint64_t key, int64_t group_size, int64_t steps_done) {
    Judged judged;
    std::vector<uint64_t> keys;
    for (const int64_t row : rows) {
      keys.push_back(derive(key, keys.size()));
      judged.prompts.push_back(dataset.examples[row]);
    }
    judged.completions = sampler_.sample(trainer, judged.prompts, keys, group_size);
    const parallel::Group& all = trainer.groups().all;
    const Json results =
        parallel::broadcast(all, all.rank() == 0 ? call_rewards(dataset, rows, steps_done, judged) : Json());
    if (results.is_object()) throw train::RolloutError("{}", results.at("error").get<std::string>());

    names_.clear();
    judged.totals.resize(judged.completions.size());
    for (const Json& result : results) {
      const double weight = weights_[names_.size()];
      names_.push_back(result.at("name"));
      std::ranges::copy(result.at("metrics").get<train::Metrics>(), std::back_inserter(judged.logged));
      OptionalValues& values = judged.by_reward.emplace_back(judged.totals.size());
      for (size_t i = 0; i < values.size(); ++i) {
        if (const Json& value = result.at("values").at(i); !value.is_null()) {
          values[i] = value.get<double>();
          judged.totals[i] = judged.totals[i].value_or(0) + weight * value.get<double>();
        }
      }
    }
    return judged;
  }

  train::Metrics metrics_of(const Judged& judged) const {
    train::Metrics metrics;
    const auto add = [&](const std::string& mean, const std::string& deviation, const OptionalValues& values) {
      if (const Spread spread(values); spread.count > 0)
        metrics.insert(metrics.end(), {{mean, spread.mean}, {deviation, spread.deviation}});
    };
    add("reward", "reward_std", judged.totals);
    for (size_t i = 0; i < names_.size(); ++i)
      add(fmt::format("rewards/{}/mean", names_[i]), fmt::format("rewards/{}/std", names_[i]), judged.by_reward[i]);
    std::ranges::move(completion_metrics(judged.completions), std::back_inserter(metrics));
    for (const auto& [name, value] : judged.logged) metrics.emplace_back("logged/" + name, value);
    return metrics;
  }

  // Makes the rows that the next steps train on. Without a KL penalty, a completion whose advantage is 0 has no
  // gradient, so it is left out of its row; it still counts in the loss's divisor.
  void take(Judged judged, int64_t step) {
    const auto group_size = static_cast<size_t>(spec_.num_generations.value());
    const RewardScale scale = spec_.scale_rewards == "group"   ? RewardScale::kGroup
                              : spec_.scale_rewards == "batch" ? RewardScale::kBatch
                                                               : RewardScale::kNone;
    const std::vector<double> advantages = advantages_of(judged.totals, group_size, scale);
    rollouts_ = std::make_shared<train::Rollouts>(train::Rollouts{.metrics = metrics_of(judged)});
    groups_.assign(judged.prompts.size(), {});
    double uniform_groups = 0;
    bool has_signal = false;
    for (size_t row = 0; row < groups_.size(); ++row) {
      auto& group = rollouts_->completions.emplace_back();
      for (size_t i = row * group_size; i < (row + 1) * group_size; ++i) {
        const Completion& completion = judged.completions[i];
        const bool is_masked = completion.is_truncated && spec_.mask_truncated_completions.value();
        has_signal |= !is_masked && advantages[i] != 0;
        if (!is_masked && (advantages[i] != 0 || spec_.beta > 0))
          groups_[row].add_answer(answered(judged.prompts[row], completion), static_cast<int32_t>(group.size()));
        group.push_back({advantages[i], is_masked ? 0 : std::ssize(completion.ids)});
      }
      uniform_groups += std::ranges::all_of(group, [](const auto& each) { return each.advantage == 0; }) ? 1 : 0;
    }
    rollouts_->metrics.emplace_back("frac_reward_zero_std", uniform_groups / static_cast<double>(groups_.size()));
    warn_if_idle(judged, has_signal, step);

    if (judged.shown.is_null()) return;
    shown_ = {{"step", step}};
    shown_.update(judged.shown);
    for (size_t i = 0; i < group_size; ++i) {
      shown_["completions"][i].update({{"reward", judged.totals[i] ? Json(*judged.totals[i]) : Json()},
                                       {"advantage", advantages[i]},
                                       {"truncated", judged.completions[i].is_truncated}});
    }
  }

  // The warning comes on the 1st, 10th, 100th ... step in a row that has nothing to learn from. A task that has been
  // mastered has such steps too, so after any useful step the first warning waits for the 10th.
  void warn_if_idle(const Judged& judged, bool has_signal, int64_t step) {
    constexpr int64_t kBackOff = 10;
    if (has_signal) {
      idle_steps_ = 0;
      next_warning_ = kBackOff;
    }
    if (has_signal || ++idle_steps_ < next_warning_) return;
    next_warning_ *= kBackOff;
    const bool all_truncated = std::ranges::all_of(judged.completions, &Completion::is_truncated);
    log::warn("step {}: no group's rewards vary{}, so there is nothing to learn from; the mean reward is {:.3g}. {}",
              step, spec_.mask_truncated_completions.value() ? " among the completions that are trained" : "",
              Spread(judged.totals).mean,
              all_truncated
                  ? fmt::format("No completion ended; raise {}", spell("max-completion-length"))
                  : "Unless the task is mastered, check the reward, or start from a model that is sometimes right");
  }

  CompletionSampler sampler_;
  ObjectiveSpec spec_;
  std::vector<double> weights_;
  int64_t seed_, steps_;
  std::shared_ptr<const TrainingData> data_;
  text::Tokenizer tokenizer_;
  std::vector<Reward> rewards_;
  std::vector<std::string> names_;

  int64_t sampled_number_ = -1;  // Which batch of prompts the next three are for.
  std::vector<data::Example> groups_;
  std::shared_ptr<train::Rollouts> rollouts_;
  Json shown_;
  int64_t idle_steps_ = 0, next_warning_ = 1;
};

}  // namespace

void reward_completions(RowSource& rows, const SamplingSettings& sampling, const FineTuneSpec& spec,
                        std::shared_ptr<const TrainingData> data, const text::Tokenizer& tokenizer, int64_t steps,
                        const parallel::Group& all) {
  const auto rollouts = std::make_shared<GroupRollouts>(sampling, spec, std::move(data), tokenizer, steps, all);
  rows.sample_training = [rollouts, prompts = rows.training](const train::Trainer& trainer, int64_t step) {
    return rollouts->step_rows(trainer, step, prompts(step));
  };
  rows.sample_validation = [rollouts](const train::Trainer& trainer, int64_t step, const train::SignalCheck& signal) {
    return rollouts->validate(trainer, step, signal);
  };
  rows.take_completions = [rollouts] { return rollouts->take_shown(); };
}

}  // namespace graft::workflows
