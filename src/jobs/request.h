// What a user asks for. The command line and each of Python's trainer classes come down to this.
#pragma once

#include "jobs/document.h"

namespace graft::jobs {

struct Trainer {
  std::string name = "the trainer";  // For messages.
  Words frameworks;                  // The labels of the runtimes that it fits, best first. Empty for any.

  // At most one of `script` and `command` is set. With neither, the runtime's own command runs.
  std::string script;  // Python source.
  Words command;
  bool starts_workers = false;  // If so, no torchrun or mpirun goes before the command.
  Words framework_args;         // For torchrun or mpirun; without either, they follow the command.

  std::optional<int64_t> num_nodes;
  std::optional<int64_t> num_proc_per_node;
  Pairs resources_per_node;
  std::string image;
};

struct PipConfig {
  Words index_urls;  // The first is the main one. With none, pip's own settings apply.
  bool quiet = true;
  bool install_as_user = false;
};

// The values of `env`, here and in an Initializer, go in the job's Secret: a name doesn't tell which are credentials.
struct RuntimeConfig {
  Pairs env;
  Words packages;
  PipConfig pip;
};

struct Initializer {
  std::string storage_uri;  // Empty for the runtime's own.
  Pairs env;
  Pairs settings;  // Variables that are known to be no credentials, such as IGNORE_PATTERNS. The TrainJob holds them.
};

struct Request {
  std::string name;  // Empty for a random one.
  Trainer trainer;
  RuntimeConfig config;
  std::map<std::string, Initializer> initializers;  // Under "dataset" and "model".
  Json patch;                                       // Merged into the TrainJob last: labels, a deadline and the like.
};

}  // namespace graft::jobs
