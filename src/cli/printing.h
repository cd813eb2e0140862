#pragma once

#include <fmt/format.h>

#include "options/option.h"
#include "workflows/report.h"

namespace graft::cli {

inline Option json_switch(bool& target, std::string help = "Print the result as JSON") {
  return {.name = "json", .target = &target, .help = std::move(help)};
}

inline void print_report(const workflows::Report& report, bool as_json) {
  fmt::print("{}\n", as_json ? report.json.dump(-1, ' ', false, Json::error_handler_t::replace) : report.text);
}

// Prints the report of a workflow that has finished, and returns the exit status.
inline int print_outcome(const workflows::Outcome& outcome, bool as_json) {
  if (outcome.stop_signal != 0) return 128 + outcome.stop_signal;
  print_report(outcome.report, as_json);
  return 0;
}

}  // namespace graft::cli
