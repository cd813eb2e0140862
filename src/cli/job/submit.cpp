#include <algorithm>

#include "base/log.h"
#include "cli/job/shared.h"

namespace graft::cli {
namespace {

jobs::Pairs as_pairs(const jobs::Words& words, std::string_view flag) {
  jobs::Pairs pairs;
  for (const std::string& word : words) {
    const size_t equals = word.find('=');
    if (equals == std::string::npos) throw InputError("{} takes words of the form NAME=VALUE", flag);
    pairs[word.substr(0, equals)] = word.substr(equals + 1);
  }
  return pairs;
}

jobs::Pairs own_variables(const jobs::Words& names) {
  jobs::Pairs values;
  for (const std::string& name : names) {
    if (name.find('=') != std::string::npos)
      throw InputError("--secret takes only a variable's name, which keeps its value off the command line");
    values[name] = jobs::value_of(environment(), name);
    if (values[name].empty()) throw InputError("--secret: one of the variables is not set; export it first");
  }
  return values;
}

struct SubmitOptions {
  jobs::Request request;
  std::string runtime;
  std::string framework;
  jobs::Words resources, variables, secrets, labels;
  std::map<std::string, std::string> addresses;
  std::optional<int64_t> deadline;
  bool dry_run = false;
  bool json = false;

  Options table() {
    jobs::Trainer& trainer = request.trainer;
    return {
        {"name", &request.name, "The job's name (default: a random one)", "NAME"},
        {"runtime", &runtime, "The runtime to use (default: the framework's only one)", "NAME"},
        {"framework", &framework, "torch, mpi, jax, xgboost or another label (default: graft's or tune's)", "LABEL"},
        {"num-nodes", &trainer.num_nodes, "The number of nodes (default: the runtime's)", "N", {}, 1},
        {"num-proc-per-node",
         &trainer.num_proc_per_node,
         "The processes on each node (default: one for each GPU)",
         "N",
         {},
         1},
        {"resources", &resources, "The resources of each node, such as gpu=1 cpu=8 memory=32Gi", "NAME=AMOUNT"},
        {"image", &trainer.image, "The container image (default: the runtime's)", "IMAGE"},
        {"no-launcher", &trainer.starts_workers, "Put no torchrun or mpirun before the command"},
        {"dataset-uri", &addresses["dataset"], "Fetched to /workspace/dataset first", "URI"},
        {"model-uri", &addresses["model"], "Fetched to /workspace/model first", "URI"},
        {"env", &variables, "Variables for every step; the values go in the job's Secret", "NAME=VALUE"},
        {"secret", &secrets, "Variables to copy from your environment into the job's Secret", "NAME"},
        {"packages", &request.config.packages, "Packages for pip to install first", "PACKAGE"},
        {"pip-index-urls", &request.config.pip.index_urls, "The main index, then others", "URL"},
        {"labels", &labels, "Labels for the TrainJob, such as a queue's", "NAME=VALUE"},
        {"deadline", &deadline, "After this long, the job fails", "SECONDS", {}, 1},
        {"dry-run", &dry_run, "Check the job and print its manifest; create nothing"},
        json_option(json)};
  }

  void describe_trainer(Arguments command) {
    jobs::Trainer& trainer = request.trainer;
    trainer.name = "the command";
    trainer.command.assign(command.begin(), command.end());
    trainer.resources_per_node = as_pairs(resources, "--resources");
    if (framework.empty() && runtime.empty() && !command.empty())
      framework = command[0] == "graft" ? "graft" : command[0] == "tune" ? "torchtune" : "";
    if (!framework.empty()) trainer.frameworks = {framework};
    request.config.env = as_pairs(variables, "--env");
    for (const auto& [name, value] : own_variables(secrets)) request.config.env[name] = value;
    for (const auto& [name, value] : as_pairs(labels, "--labels")) request.patch["metadata"]["labels"][name] = value;
    if (deadline) request.patch["spec"]["activeDeadlineSeconds"] = *deadline;
  }

  void describe_initializers(const jobs::Runtime& chosen) {
    const jobs::Pairs& shared = request.config.env;
    for (const auto& [kind, address] : addresses) {
      const bool has_own = !jobs::named(jobs::at(chosen.initializer_container(kind), "env"), "STORAGE_URI").is_null();
      if (!address.empty() || (has_own && !shared.empty())) request.initializers[kind] = {address, shared};
    }
  }
};

}  // namespace

int submit_job(Arguments arguments) {
  const auto dashes = std::ranges::find(arguments, "--");
  JobOptions options;
  SubmitOptions chosen;
  const Usage usage{
      "job submit", "Starts the command after -- as a job, and prints the job's name.",
      "graft job submit --num-nodes 2 -- graft train --model M --data D --output /workspace/output --resume",
      "name runtime num-nodes num-proc-per-node resources dry-run"};
  if (!options.parse(usage, chosen.table(), {arguments.begin(), dashes}, false)) return 0;
  chosen.describe_trainer({dashes == arguments.end() ? dashes : dashes + 1, arguments.end()});

  const jobs::Client client = options.client();
  const jobs::Runtime runtime = client.runtime_for(chosen.request.trainer, chosen.runtime);
  chosen.describe_initializers(runtime);
  if (chosen.dry_run) {
    const jobs::Submission submission = client.check(chosen.request, runtime);
    if (!submission.secrets.empty()) log::info("The Secret {} is not shown", submission.secret_name);
    chosen.json ? print_json(submission.job) : fmt::print("{}", jobs::as_yaml(submission.job));
    return 0;
  }
  const std::string name = client.submit(chosen.request, runtime);
  log::info("Created the job {} with the runtime {} {}", name, runtime.name(), client.place());
  chosen.json ? print_json(summary_of(client.job(name))) : fmt::print("{}\n", name);
  return 0;
}

}  // namespace graft::cli
