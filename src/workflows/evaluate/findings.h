// Turns the scores of an evaluation into its report and its rows.
#pragma once

#include "workflows/evaluate/scoring.h"
#include "workflows/report.h"

namespace graft::workflows {

struct Findings {
  // Each has the row's place, its loss, and if there is a tokenizer its prompt and answer. An answered row also has its
  // prediction and a verdict. The base's figures have the same names after "base_".
  std::vector<Json> rows;
  Report report;
};

// The report has the scores, a confusion table if the answers are a few labels, and the `worst` rows.
Findings describe_scores(const data::Dataset& dataset, const std::optional<data::TextFormat>& format,
                         const Scores& tuned, const std::optional<Scores>& base, int64_t worst);

}  // namespace graft::workflows
