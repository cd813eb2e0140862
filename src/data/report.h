// Summaries and statistics of a whole data set, for people to read.
#pragma once

#include <string>

#include "data/dataset.h"

namespace graft::data {

// "1,100 rows, 61,000 tokens (42% trained), longest 96; 3 cut at 96 tokens, 1 dropped ..."
std::string summarize(const Dataset& dataset);

// The summary, then a line each for lengths, rows cut or left out, and duplicates. Rows are the same if their tokens
// and labels are, whatever their files' formats.
std::string report(const Dataset& dataset);

// Returns a line for each source on how often an epoch draws its rows, given the sources' shares. Returns "" if there
// are no shares.
std::string report_shares(const Dataset& dataset, const std::vector<std::string>& sources,
                          const std::vector<double>& shares);

// Returns a line on the validation rows that are also training rows, and one on those that share only their prompt.
std::string report_overlap(const Dataset& training, const Dataset& validation);

}  // namespace graft::data
