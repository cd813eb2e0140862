// The headings under which --help lists a command's options.
#pragma once

#include "cli/arguments.h"

namespace graft::cli {

struct OptionGroup {
  std::string heading;
  std::vector<const Option*> options;
};

// Returns the groups that have options, starting with the command's common ones. A short list is one group.
std::vector<OptionGroup> group_options(const Usage& usage, const Options& options);

}  // namespace graft::cli
