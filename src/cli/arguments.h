// Parses a command's arguments into its option table.
#pragma once

#include <span>

#include "options/option.h"
#include "options/suggestion.h"

namespace graft::cli {

using Arguments = std::span<const std::string>;

struct Usage {
  std::string command;
  std::string summary;
  std::string example;
  std::string common_options;  // Names, between spaces. --help lists these options first.
};

// Sets the options from --config and then from the flags, which win. Returns false if it printed --help instead, or
// the JSON of --describe, from which the manual's tables and the Python API's keywords are generated.
[[nodiscard]] bool parse_options(const Usage& usage, const Options& options, Arguments arguments,
                                 const std::vector<Precedence>& precedences = {});

// Adds an option of the command line's own, such as --json, to a workflow's table. --help lists it before the option
// named `next`, or last if `next` is empty.
Options with_option(Options options, Option added, std::string_view next = "");

}  // namespace graft::cli
