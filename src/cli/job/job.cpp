#include <limits>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/job/shared.h"
#include "jobs/local/supervisor.h"

namespace graft::cli {
namespace {

void print_job(const jobs::Job& job, bool json) {
  if (json) return print_json(summary_of(job));
  std::vector<jobs::Words> rows = {{"name", job.name},
                                   {"status", job.message.empty() ? job.status : job.status + ": " + job.message},
                                   {"runtime", job.runtime.name()},
                                   {"nodes", std::to_string(job.num_nodes)},
                                   {"created", job.created}};
  if (!job.workspace.empty()) rows.push_back({"workspace", job.workspace});
  for (const jobs::Step& step : job.steps) rows.push_back({step.name, step.status});
  print_table(rows);
}

int list_jobs(Arguments arguments) {
  JobOptions options;
  std::string runtime;
  bool json = false;
  const Options own = {
      {.name = "runtime", .target = &runtime, .help = "List only this runtime's jobs", .placeholder = "NAME"},
      json_option(json)};
  if (!options.parse({"job list", "Lists the jobs, oldest first.", "graft job list"}, own, arguments, false)) return 0;
  Json summaries = Json::array();
  std::vector<jobs::Words> rows = {{"NAME", "STATUS", "RUNTIME", "NODES", "CREATED"}};
  for (const jobs::Job& job : options.client().jobs(runtime)) {
    summaries.push_back(summary_of(job));
    rows.push_back({job.name, job.status, job.runtime.name(), std::to_string(job.num_nodes), job.created});
  }
  json ? print_json(summaries) : print_table(rows);
  return 0;
}

int get_job(Arguments arguments) {
  JobOptions options;
  bool json = false;
  const Usage usage{"job get", "Shows the job NAME and its steps.", "graft job get first"};
  if (options.parse(usage, {json_option(json)}, arguments, true)) print_job(options.client().job(options.name), json);
  return 0;
}

int print_logs(Arguments arguments) {
  JobOptions options;
  std::string step = "node-0";
  bool follow = false;
  const Options own = {
      {.name = "step",
       .target = &step,
       .help = "node-N, dataset-initializer or model-initializer",
       .placeholder = "STEP"},
      {.name = "follow", .target = &follow, .help = "Wait for the step to start, and go on until it ends"}};
  const Usage usage{"job logs", "Prints what a step of the job NAME has written.", "graft job logs first --follow"};
  if (!options.parse(usage, own, arguments, true)) return 0;
  const jobs::Client client = options.client();
  const std::unique_ptr<jobs::Log> stream = client.log(options.name, step, follow);
  if (!stream) log::warn("{} has no log; `graft job get {}` shows the steps", step, options.name);
  while (const std::optional<std::string> bytes = stream ? stream->read() : std::nullopt) {
    std::fwrite(bytes->data(), 1, bytes->size(), stdout);
    if (std::fflush(stdout) != 0) throw Error("standard output can't be written");
  }
  return 0;
}

int list_events(Arguments arguments) {
  JobOptions options;
  bool json = false;
  const Usage usage{"job events", "Lists what has happened to the job NAME and its pods.", "graft job events first"};
  if (!options.parse(usage, {json_option(json)}, arguments, true)) return 0;
  Json summaries = Json::array();
  std::vector<jobs::Words> rows = {{"TIME", "OBJECT", "REASON", "MESSAGE"}};
  for (const jobs::Event& event : options.client().events(options.name)) {
    summaries.push_back(summary_of(event));
    rows.push_back({event.time, event.kind + "/" + event.object, event.reason, event.message});
  }
  json ? print_json(summaries) : print_table(rows);
  return 0;
}

int wait_for_job(Arguments arguments) {
  JobOptions options;
  jobs::Waiting waiting;
  std::optional<double> timeout;
  bool json = false;
  const Options own = {{.name = "status",
                        .target = &waiting.statuses,
                        .help = "Any of Created, Running, Complete and Failed",
                        .placeholder = "STATUS"},
                       {.name = "timeout",
                        .target = &timeout,
                        .help = "How long to wait (default: no limit)",
                        .placeholder = "SECONDS",
                        .least = 0.01},
                       json_option(json)};
  const Usage usage{"job wait", "Waits for the job NAME. The exit status is 1 if it fails or the time runs out.",
                    "graft job wait first --timeout 3600"};
  if (!options.parse(usage, own, arguments, true)) return 0;
  waiting.timeout = timeout.value_or(std::numeric_limits<double>::infinity());
  waiting.interval = std::min(1.0, waiting.timeout / 2);
  print_job(options.client().wait(options.name, waiting), json);
  return 0;
}

int delete_job(Arguments arguments) {
  JobOptions options;
  const Usage usage{"job delete", "Stops the job NAME, and deletes it with its logs and its /workspace.",
                    "graft job delete first"};
  bool force = false;
  const Options own = {
      {.name = "force", .target = &force, .help = "Delete it even if /workspace holds its result or checkpoints"}};
  if (options.parse(usage, own, arguments, true)) options.client().remove(options.name, force);
  return 0;
}

}  // namespace

int job_command(Arguments arguments) {
  if (arguments.size() == 1 && arguments[0] == "--supervise") {
    jobs::supervise();
    return 0;
  }
  constexpr Action kActions[] = {{"submit", submit_job, "Start a command as a job"},
                                 {"list", list_jobs, "List the jobs"},
                                 {"get", get_job, "Show a job and its steps"},
                                 {"logs", print_logs, "Print a step's output"},
                                 {"events", list_events, "List what has happened to a job"},
                                 {"wait", wait_for_job, "Wait for a job to end"},
                                 {"delete", delete_job, "Stop a job and delete it"}};
  return run_action("job", kActions, arguments);
}

}  // namespace graft::cli
