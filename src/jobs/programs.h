// Finding and running other programs.
#pragma once

#include "base/process.h"
#include "jobs/document.h"

namespace graft::jobs {

// Returns a variable's value, or `otherwise` if it is unset or empty.
std::string value_of(const Variables& variables, const std::string& name, const std::string& otherwise = "");
Words path_list(std::string_view joined_by_colons);

// Looks the first word up in the PATH of `variables`, as a shell would. Throws an InputError if it isn't there.
ChildProcess::Command command_from(const Words& words, Variables variables);

int run_to_end(const ChildProcess::Command& command);  // Returns its exit status.

void sleep_seconds(double seconds);

}  // namespace graft::jobs
