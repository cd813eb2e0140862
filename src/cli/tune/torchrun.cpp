#include "cli/tune/torchrun.h"

#include <algorithm>

#include "base/error.h"

namespace graft::cli::tune {
namespace {

// The first seven place the ranks. The rest are about restarts, logs and Python, and have nothing to act on here.
std::vector<std::string> option_names() {
  return {"nnodes",       "nproc-per-node", "node-rank", "master-addr", "master-port",  "rdzv-endpoint",
          "standalone",   "rdzv-backend",   "rdzv-id",   "rdzv-conf",   "max-restarts", "monitor-interval",
          "start-method", "role",           "log-dir",   "redirects",   "tee",          "local-ranks-filter",
          "local-addr",   "logs-specs"};
}

std::string variable_of(std::string name) {
  for (char& letter : name) letter = letter == '-' ? '_' : static_cast<char>(std::toupper(letter));
  return "PET_" + name;
}

// Sets the master's address and port from "host", "host:29500" or "[::1]:29500".
void add_endpoint(std::string_view endpoint, Variables& variables) {
  if (const size_t colon = endpoint.rfind(':'); colon != std::string::npos && !endpoint.ends_with(']')) {
    variables["PET_MASTER_PORT"] = endpoint.substr(colon + 1);
    endpoint = endpoint.substr(0, colon);
  }
  variables["PET_MASTER_ADDR"] = endpoint.starts_with('[') ? endpoint.substr(1, endpoint.size() - 2) : endpoint;
}

}  // namespace

TorchrunOptions TorchrunOptions::read(Arguments arguments) {
  const std::vector<std::string> names = option_names();
  TorchrunOptions options;
  size_t& next = options.words;
  while (next < arguments.size() && arguments[next].starts_with('-')) {
    const std::string& word = arguments[next++];
    const size_t equals = word.find('=');
    const std::string flag = word.substr(0, equals);
    std::string name = flag == "-r" ? "redirects" : flag == "-t" ? "tee" : flag.substr(flag.starts_with("--") ? 2 : 0);
    std::ranges::replace(name, '_', '-');
    if (name == "config") throw InputError("the recipe comes before --config: tune run RECIPE --config CONFIG");
    if (std::ranges::count(names, name) == 0)
      throw InputError("{} is not an option of `tune run`{}", flag, suggestion(name, names, "--"));
    std::string& value = options.given[variable_of(name)];
    if (name == "standalone") {
      value = "1";
    } else if (equals != std::string::npos) {
      value = word.substr(equals + 1);
    } else if (next < arguments.size()) {
      value = arguments[next++];
    } else {
      throw InputError("{} needs a value", flag);
    }
  }
  return options;
}

Variables TorchrunOptions::for_launcher(Variables inherited) const {
  Variables changes = given;
  const auto value = [&](const std::string& name) { return changes.contains(name) ? changes[name] : inherited[name]; };
  if (value("PET_NPROC_PER_NODE") == "gpu") changes["PET_NPROC_PER_NODE"] = "auto";
  if (value("PET_NPROC_PER_NODE").empty() && !given.empty()) changes["PET_NPROC_PER_NODE"] = "1";

  std::string nodes = value("PET_NNODES");
  if (const size_t colon = nodes.find(':'); colon != std::string::npos) {
    if (nodes.substr(0, colon) != nodes.substr(colon + 1))
      throw InputError("--nnodes {}: a run can't change its number of nodes; give one number", nodes);
    changes["PET_NNODES"] = nodes = nodes.substr(0, colon);
  }
  if (nodes.empty() || nodes == "1") return changes;

  if (given.contains("PET_STANDALONE")) throw InputError("--standalone is for one node, but --nnodes is {}", nodes);
  if (const std::string endpoint = value("PET_RDZV_ENDPOINT"); !endpoint.empty()) add_endpoint(endpoint, changes);
  if (value("PET_MASTER_ADDR").empty())
    throw InputError("--nnodes {} needs --rdzv_endpoint HOST:PORT, with the first node's host", nodes);
  if (value("PET_NODE_RANK").empty()) changes["PET_NODE_RANK"] = inherited["SLURM_NODEID"];
  if (value("PET_NODE_RANK").empty())
    throw InputError("--nnodes {} needs --node_rank on each node, with 0 on that of --rdzv_endpoint", nodes);
  return changes;
}

}  // namespace graft::cli::tune
