// Adds a run's results to its model card.
#pragma once

#include "base/files.h"

namespace graft::workflows {

// Returns the card with the losses that the run's metrics.jsonl has so far, in a table and in the hub's `model-index`.
// With `keeps_best`, the saved weights are those of the best validation. The card ends in a comment with its checksum.
std::string card_with_results(const std::string& card, const fs::path& run, bool keeps_best);

// Whether the text is such a card, and nobody has edited it.
bool is_unedited_card(const std::string& text);

}  // namespace graft::workflows
