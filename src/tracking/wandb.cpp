// Weights & Biases has no public protocol, so its Python package runs in a child process: see wandb_relay.py.
#include <unistd.h>

#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/process.h"
#include "base/progress.h"
#include "report/curves.h"
#include "tracking/tracker.h"

namespace graft::tracking {
namespace {

constexpr const char* kRelay =
#include "wandb_relay.inc"
    ;
constexpr double kSecondsToStart = 10;   // From its own start. Python takes a few seconds to import the package.
constexpr double kSecondsToFinish = 15;  // From the run's end, if W&B has answered.

void wait_briefly() { std::this_thread::sleep_for(std::chrono::milliseconds(20)); }

class Wandb final : public Tracker {
 public:
  explicit Wandb(const TrackedRun& run) {
    Json curves;
    for (const report::Curve& curve : report::common_curves()) curves.push_back({curve.tag, curve.key, curve.divisor});
    const Json described = {{"id", run.id},
                            {"name", run.name},
                            {"settings", run.settings},
                            {"curves", curves},
                            {"bookkeeping", report::kBookkeeping},
                            {"metrics", (run.folder / "metrics.jsonl").string()}};
    if (!tell(described.dump(-1, ' ', true, Json::error_handler_t::replace))) throw Error("out of memory");
    ChildProcess::Command command = python_command(kRelay);
    command.input = input_.number();
    command.output = output_.number();
    command.errors = errors_.number();
    relay_.emplace(command);
  }
  Wandb(const Wandb&) = delete;
  Wandb& operator=(const Wandb&) = delete;

  ~Wandb() override {
    try {
      const Stopwatch since_end;
      const auto is_worth_waiting = [&] {
        return output_.contents().empty() ? since_start_.seconds() < kSecondsToStart
                                          : since_end.seconds() < kSecondsToFinish;
      };
      if (tell(is_finished_ ? "0" : "1")) {
        while (!relay_->end() && is_worth_waiting()) wait_briefly();
      }
      const std::optional<ChildProcess::End> end = relay_->end();
      if (!end || end->status != 0 || end->signal != 0) {
        log::warn(
            "W&B lacks some of this run's metrics; check `wandb login` and the network. Resuming the run, even "
            "if it is finished, sends them");
      }
    } catch (const std::exception&) {  // The run's result doesn't depend on the tracker.
      return;
    }
  }

  void mark_finished() override { is_finished_ = true; }

 private:
  bool tell(std::string line) const {
    line += '\n';
    return write(input_.number(), line.data(), line.size()) == std::ssize(line);
  }

  // The package's own messages aren't shown, since they might quote its key.
  Descriptor input_ = Descriptor::in_memory(), output_ = Descriptor::in_memory(), errors_ = Descriptor::null();
  Stopwatch since_start_;
  bool is_finished_ = false;
  std::optional<ChildProcess> relay_;
};

}  // namespace

void check_wandb() {
  const Descriptor silence = Descriptor::null();
  ChildProcess::Command command =
      python_command("import importlib.util; sys.exit(not importlib.util.find_spec('wandb'))");
  command.input = command.output = command.errors = silence.number();
  ChildProcess python(command);
  while (!python.end()) wait_briefly();
  if (python.end()->status != 0)
    throw InputError("{} has no wandb package; install it, or name another Python in GRAFT_PYTHON",
                     command.arguments[0]);
}

std::unique_ptr<Tracker> start_wandb(const TrackedRun& run) { return std::make_unique<Wandb>(run); }

}  // namespace graft::tracking
