// The `configs` at the top of a data set's README.md, which say what files make each split.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "data/sources/splits.h"

namespace graft::data {

inline constexpr const char* kDataCard = "README.md";

// Returns those of `paths` that the card's default configuration lists for a split, if any. Several
// configurations and no default, several splits that could be meant, or configurations that can't be read are an
// InputError that opens with `place`.
std::vector<std::string> card_files(std::string_view card, const std::vector<std::string>& paths, Split split,
                                    std::string_view place);

}  // namespace graft::data
