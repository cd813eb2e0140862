#include "train/objectives/answer_sums.h"

namespace graft::train {

using data::kPreferenceAnswers;

BatchAnswers::BatchAnswers(const model::Batch& batch, const ops::Backend& backend) {
  std::map<int64_t, int64_t> place_of_row;
  std::vector<int64_t> rows, places;
  std::vector<double> lengths;
  for (size_t output = 0; output < batch.output_rows.size(); ++output) {
    const auto [entry, is_new] = place_of_row.try_emplace(batch.output_rows[output], std::ssize(rows));
    if (is_new) rows.push_back(entry->first);
    lengths.resize(rows.size() * kPreferenceAnswers);
    ++lengths[places.emplace_back(entry->second * kPreferenceAnswers + batch.output_answers[output])];
  }
  rows_ = backend.upload(at::tensor(rows));
  places_ = backend.upload(at::tensor(places));
  lengths_ = backend.upload(at::tensor(lengths)).view({-1, kPreferenceAnswers});
}

Tensor BatchAnswers::sums(const Tensor& values) const {
  return lengths_.new_zeros({lengths_.numel()}).index_add(0, places_, values.to(at::kDouble)).view(lengths_.sizes());
}

Tensor answer_log_probabilities(const Step& step, const model::Schedule& schedule, const model::Adapter& adapter) {
  Tensor all = at::zeros({step.rows(), kPreferenceAnswers}, schedule.backend.activations().dtype(at::kDouble));
  step.score(schedule, adapter, [&](const model::Batch& batch, const Tensor& log_probabilities) {
    const BatchAnswers answers(batch, schedule.backend);
    all.index_add_(0, answers.rows(), answers.sums(log_probabilities));
  });
  return all;
}

}  // namespace graft::train
