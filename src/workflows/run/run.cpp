#include "workflows/run/run.h"

#include <set>

#include "base/checksum.h"
#include "base/events.h"
#include "base/log.h"
#include "base/spelling.h"
#include "jobs/status_report.h"
#include "tracking/tracker.h"
#include "workflows/run/execute.h"
#include "workflows/run/folder.h"
#include "workflows/run/folder_observer.h"
#include "workflows/run/summary.h"

namespace graft::workflows {
namespace {

// Its all-reduces also act as a barrier, which keeps rank 0 from writing until all the ranks have looked at the folder.
void check_ranks_agree(const Plan& plan, const parallel::Group& all) {
  const auto differs = [&](int64_t value) {
    const int64_t largest = max_over_ranks(value, all);
    return largest != min_over_ranks(value, all);
  };
  if (differs(plan.start.steps_done())) {
    throw InputError("{}: the ranks see different checkpoints there; they must share that folder",
                     spell("output", plan.spec.output));
  }
  if (differs(static_cast<int64_t>(checksum(plan.identity.dump()) >> 1)))
    throw InputError("the ranks have different options, models or data; start them all alike");
}

Observer job_status_observer(int64_t steps) {
  const auto status = std::make_shared<std::optional<jobs::StatusReport>>();
  return {.before_steps = [status, steps] { status->emplace(steps); },
          .on_metrics = [status](const Json& line) { (*status)->record(line); },
          .on_success = [status] { (*status)->finish(); }};
}

Observer tracker_observer(const std::string& name, const fs::path& folder) {
  const auto tracker = std::make_shared<std::unique_ptr<tracking::Tracker>>();
  const auto start = [=] {
    try {
      *tracker = tracking::start_tracker(name, folder);
    } catch (const std::exception& error) {
      log::warn("{} can't start ({}); training goes on", spell("report-to", name), error.what());
    }
  };
  const auto finish = [tracker] {
    if (*tracker) (*tracker)->mark_finished();
  };
  return {.on_start = start, .on_success = finish};
}

}  // namespace

Outcome run(Plan& plan, const Host& host, std::vector<Observer> observers) {
  const RunSpec& spec = plan.spec;
  if (!spec.output.empty() && !plan.start.continues_output && !spec.state_only)
    check_files_are_free(spec.output, plan.files.all(), spec.resume);
  const std::set<std::string> trackers(spec.report_to.begin(), spec.report_to.end());
  if (host.groups.all.rank() == 0) std::ranges::for_each(trackers, tracking::check_tracker);
  check_ranks_agree(plan, host.groups.all);
  if (spec.dry_run) return {.report = describe_plan(plan, host.groups)};
  if (host.groups.all.rank() == 0) {
    observers.insert(observers.begin(), job_status_observer(plan.loop.steps));
    observers.insert(observers.begin(), folder_observer(plan));
    for (const std::string& name : trackers) observers.push_back(tracker_observer(name, spec.output));
    observers.push_back({.on_metrics = [](const Json& line) { events::send("metrics", line); }});
  }
  return execute(plan, host, std::move(observers));
}

}  // namespace graft::workflows
