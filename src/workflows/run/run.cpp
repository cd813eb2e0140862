#include "workflows/run/run.h"

#include "base/checksum.h"
#include "base/spelling.h"
#include "jobs/status_report.h"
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

}  // namespace

Outcome run(Plan& plan, const Host& host, std::vector<Observer> observers) {
  const RunSpec& spec = plan.spec;
  if (!spec.output.empty() && !plan.start.continues_output && !spec.state_only)
    check_files_are_free(spec.output, plan.files.all(), spec.resume);
  check_ranks_agree(plan, host.groups.all);
  if (spec.dry_run) return {.report = describe_plan(plan, host.groups)};
  if (host.groups.all.rank() == 0) {
    observers.insert(observers.begin(), job_status_observer(plan.loop.steps));
    observers.insert(observers.begin(), folder_observer(plan));
  }
  return execute(plan, host, std::move(observers));
}

}  // namespace graft::workflows
