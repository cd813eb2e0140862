#include "jobs/programs.h"

#include <unistd.h>

#include <chrono>
#include <thread>

#include "base/error.h"

namespace graft::jobs {

std::string value_of(const Variables& variables, const std::string& name, const std::string& otherwise) {
  const auto found = variables.find(name);
  return found == variables.end() || found->second.empty() ? otherwise : found->second;
}

Words path_list(std::string_view joined_by_colons) {
  Words paths(1);
  for (const char letter : joined_by_colons) {
    if (letter == ':') {
      paths.emplace_back();
    } else {
      paths.back() += letter;
    }
  }
  std::erase(paths, "");
  return paths;
}

ChildProcess::Command command_from(const Words& words, Variables variables) {
  const std::string& name = words.at(0);
  const bool is_path = name.find('/') != std::string::npos;
  for (const std::string& folder : is_path ? Words{"."} : path_list(value_of(variables, "PATH", "/usr/bin:/bin"))) {
    const fs::path program = fs::path(folder) / name;
    if (access(program.c_str(), X_OK) == 0 && fs::is_regular_file(program))
      return {program, {words.begin() + 1, words.end()}, std::move(variables)};
  }
  if (name == "graft" || name == "tune") {
    throw InputError(
        "{:?} is not a program on PATH. The job client doesn't hold it: run pip install 'graft-llm[train]', or "
        "`make install PREFIX=...` in Graft's repository, and put that bin/ on PATH (docs/installing.md)",
        name);
  }
  throw InputError("{:?} is not a program{}", name, is_path ? "" : " on PATH; install it, or give its path");
}

int run_to_end(const ChildProcess::Command& command) {
  ChildProcess child(command);
  while (!child.end()) sleep_seconds(0.01);
  return child.end()->status;
}

void sleep_seconds(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

}  // namespace graft::jobs
