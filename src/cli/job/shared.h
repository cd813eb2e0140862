// What the actions of `graft job` and `graft runtime` have in common.
#pragma once

#include "cli/arguments.h"
#include "jobs/client.h"

namespace graft::cli {

struct Action {
  const char* name;
  int (*run)(Arguments);
  const char* summary;
};

int run_action(const std::string& command, std::span<const Action> actions, Arguments arguments);

// An action's options, with those that choose the back end.
class JobOptions {
 public:
  JobOptions();
  JobOptions(const JobOptions&) = delete;
  JobOptions& operator=(const JobOptions&) = delete;

  // With `takes_name`, the first word that is no flag is `name`. Returns false if it printed --help instead.
  bool parse(const Usage& usage, Options own, Arguments arguments, bool takes_name);
  jobs::Client client() const { return jobs::Client(config_); }

  std::string name;

 private:
  jobs::ClientConfig config_;
};

Option json_option(bool& json);
void print_json(const Json& value);
void print_table(const std::vector<jobs::Words>& rows);

int submit_job(Arguments arguments);

}  // namespace graft::cli
