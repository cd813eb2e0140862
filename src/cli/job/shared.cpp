#include "cli/job/shared.h"

#include "cli/completion.h"
#include "cli/positional.h"

namespace graft::cli {

int run_action(const std::string& command, std::span<const Action> actions, Arguments arguments) {
  if (arguments.empty() || jobs::among(arguments[0], {"--help", "-h", "help"})) {
    std::FILE* stream = arguments.empty() ? stderr : stdout;
    fmt::print(stream, "Usage: graft {} ACTION [OPTIONS]\n\n", command);
    for (const Action& action : actions) fmt::print(stream, "  {:<10}{}\n", action.name, action.summary);
    fmt::print(stream, "\n`graft {0} ACTION --help` lists an action's options.\n\nExample: graft {0} list\n", command);
    return arguments.empty() ? 2 : 0;
  }
  if (asks_for_completions(arguments)) {
    for (const Action& action : actions) fmt::print("{} command\n", action.name);
    return 0;
  }
  jobs::Words names;
  for (const Action& action : actions) {
    if (arguments[0] == action.name) return action.run(arguments.subspan(1));
    names.emplace_back(action.name);
  }
  throw InputError("'{}' is not an action of `graft {}`{}", arguments[0], command, suggestion(arguments[0], names));
}

JobOptions::JobOptions() {
  const fs::path program = fs::read_symlink("/proc/self/exe");
  config_.local = {.supervisor = {program, "job", "--supervise"}, .programs = program.parent_path()};
}

bool JobOptions::parse(const Usage& usage, Options own, Arguments arguments, bool takes_name) {
  if (takes_name) {
    own.push_back(
        {.name = "name", .target = &name, .help = "The same as NAME", .placeholder = "NAME", .required = true});
  }
  const Options common = {{.name = "backend",
                           .target = &config_.backend,
                           .help = "auto is kubernetes if a cluster is configured",
                           .choices = {"auto", "local", "kubernetes"}},
                          {.name = "kubeconfig",
                           .target = &config_.cluster.config_file,
                           .help = "Default: $KUBECONFIG, ~/.kube/config, or the pod's account",
                           .placeholder = "FILE"},
                          {.name = "context",
                           .target = &config_.cluster.context,
                           .help = "The kubeconfig's context to use",
                           .placeholder = "NAME"},
                          {.name = "namespace",
                           .target = &config_.cluster.name_space,
                           .help = "The Kubernetes namespace (default: the context's)",
                           .placeholder = "NAME"}};
  own.insert(own.end(), common.begin(), common.end());
  return takes_name ? parse_options(usage, own, with_positional_as("name", arguments, own))
                    : parse_options(usage, own, arguments);
}

Option json_option(bool& json) { return {.name = "json", .target = &json, .help = "Print JSON"}; }

void print_json(const Json& value) { fmt::print("{}\n", value.dump(-1, ' ', false, Json::error_handler_t::replace)); }

void print_table(const std::vector<jobs::Words>& rows) {
  std::vector<size_t> widths(rows.at(0).size());
  for (const jobs::Words& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const jobs::Words& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) fmt::print("{:<{}}", row[i], widths[i] + 2);
    fmt::print("{}\n", row.back());
  }
}

}  // namespace graft::cli
