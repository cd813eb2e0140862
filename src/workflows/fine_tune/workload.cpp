#include "workflows/fine_tune/workload.h"

#include "train/objectives/objectives.h"

namespace graft::workflows {

int64_t longest_sequence(const FineTuneSpec& spec, const data::Dataset& rows, const DataSurvey& survey) {
  if (survey.prompts == 0) return rows.totals.longest;
  return std::max(rows.totals.longest,
                  std::min(rows.max_length, survey.longest_prompt + spec.objective.max_completion_length.value()));
}

train::Workload workload_of(const FineTuneSpec& spec, const Plan& plan, const TrainingData& data,
                            const DataSurvey& training, const DataSurvey& validation) {
  const ObjectiveSpec& objective = spec.objective;
  const model::Packing packing = plan.model.decoder.packing(plan.model.adapter, 0, /*training=*/true);
  const int64_t group_size = objective.num_generations.value_or(1);
  const int64_t completion_tokens = objective.max_completion_length.value_or(0);

  // The most tokens of one row that a micro-batch must hold.
  const auto most_together = [&](const data::Dataset& rows, const DataSurvey& survey) {
    int64_t most = rows.totals.most_together;
    if (data::is_preference(objective.row_kind())) {  // A row's sequences can't be divided among micro-batches.
      const bool is_whole = packing.shares_trunks && most < data::most_tokens_together(rows.totals.longest);
      return is_whole ? most : survey.longest_unshared;
    }
    if (survey.prompts == 0) return most;
    const int64_t longest = longest_sequence(spec, rows, survey);
    const int64_t group = survey.longest_prompt + group_size * (std::min(completion_tokens, longest) + 1);
    return std::max({most, longest, packing.shares_trunks ? std::min(group, data::most_tokens_together(longest)) : 0});
  };
  const int64_t batches = data.steps_per_epoch / objective.num_iterations.value_or(1);
  train::Workload workload{
      .longest_row = most_together(data.training, training),
      .longest_validation_row = objective.name == "grpo" ? 0 : most_together(data.validation, validation),
      .shared_prefix = spec.batch_size > 2 && packing.shares_prefix && group_size == 1 ? training.shared_prefix : 0,
      .step_tokens = (data.training.totals.tokens + training.prompts * group_size * completion_tokens) / batches,
      .logit_buffers = objective.name == "distill" ? train::kDistillationLogitBuffers : 0};
  if (training.prompts + validation.prompts > 0) {
    const int64_t prompts = std::min(spec.batch_size, std::max(training.prompts, validation.prompts));
    const int64_t mean_prompt =
        (training.prompt_tokens + validation.prompt_tokens) / (training.prompts + validation.prompts);
    workload.longest_sampled =
        std::max(longest_sequence(spec, data.training, training), longest_sequence(spec, data.validation, validation));
    workload.sampled_sequences = prompts * group_size;
    workload.sampled_tokens =
        prompts * (mean_prompt + group_size * std::min(completion_tokens, workload.longest_sampled));
  }
  return workload;
}

}  // namespace graft::workflows
