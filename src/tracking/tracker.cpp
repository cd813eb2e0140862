#include "tracking/tracker.h"

#include <random>

#include "base/error.h"
#include "base/spelling.h"
#include "report/history.h"

namespace graft::tracking {

TrackedRun TrackedRun::in(const fs::path& folder) {
  const fs::path id_file = folder / ".tracking-id";
  if (!fs::exists(id_file)) {
    std::random_device random;
    write_file(id_file, fmt::format("{:08x}{:08x}", random(), random()));
  }
  TrackedRun run{fs::absolute(folder), fs::canonical(folder).filename().string(), read_file(id_file), Json::object()};
  std::erase_if(run.id, [](unsigned char letter) { return std::isalnum(letter) == 0; });
  for (const auto& [key, value] : report::History::read(folder).settings) run.settings[key] = value;
  return run;
}

std::vector<std::string> tracker_names() { return {"mlflow", "wandb"}; }

void check_tracker(const std::string& name) {
  try {
    name == "mlflow" ? check_mlflow() : check_wandb();
  } catch (const InputError& error) {
    throw InputError("{}: {}", spell("report-to", name), error.what());
  }
}

std::unique_ptr<Tracker> start_tracker(const std::string& name, const fs::path& run_folder) {
  return name == "mlflow" ? start_mlflow(TrackedRun::in(run_folder)) : start_wandb(TrackedRun::in(run_folder));
}

}  // namespace graft::tracking
