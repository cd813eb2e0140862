// What is said of a whole data set.
#pragma once

#include <string>

#include "data/dataset.h"

namespace graft::data {

// "1,100 rows, 61,000 tokens (42% trained), longest 96; 3 cut at 96 tokens, 1 dropped ..."
std::string summarize(const Dataset& dataset);

// The summary, then a line each for lengths, rows cut or left out, and duplicates. Rows are the same if their tokens
// and labels are, whatever their files' formats.
std::string report(const Dataset& dataset);

// A line for each source on how often an epoch draws its rows, given the sources' shares. Empty without those.
std::string report_shares(const Dataset& dataset, const std::vector<std::string>& sources,
                          const std::vector<double>& shares);

// A line on the rows of `validation` that are in `training` too, and one on those whose prompt alone is.
std::string report_overlap(const Dataset& training, const Dataset& validation);

}  // namespace graft::data
