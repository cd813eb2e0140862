// Starts this machine's ranks and supervises them. The parent forwards signals to them, and reports their outcome as
// one message and one exit status.
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <deque>

#include "base/error.h"
#include "base/progress.h"
#include "base/signals.h"
#include "parallel/nccl_environment.h"
#include "parallel/node.h"

namespace graft::parallel {
namespace {

// How long the other ranks get to exit after one fails, before they are killed. They normally exit by themselves,
// unless they are suspended or haven't connected yet.
constexpr double kSecondsBeforeKill = 5;

bool asks_to_stop(int signal) { return signal == SIGPIPE || std::ranges::count(kStopSignals, signal) > 0; }

// Blocks the signals that the parent handles, for as long as this object lives, so that next() can receive them.
class BlockedSignals {
 public:
  BlockedSignals() {
    sigemptyset(&blocked_);
    for (const int signal : kStopSignals) sigaddset(&blocked_, signal);
    for (const int signal : {SIGPIPE, SIGTSTP, SIGCHLD}) sigaddset(&blocked_, signal);
    pthread_sigmask(SIG_BLOCK, &blocked_, &before_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

  // Returns the next pending signal, or a negative number if none arrives within a tenth of a second.
  int next() const {
    const timespec wait{.tv_nsec = 100'000'000};
    return sigtimedwait(&blocked_, nullptr, &wait);
  }

 private:
  sigset_t blocked_{};
  sigset_t before_{};
};

struct Rank {
  int64_t number = 0;
  Descriptor notices = Descriptor::in_memory();  // Where the rank writes why it stopped, if another rank caused it.
  Descriptor errors;                             // Its captured standard error. The first rank keeps the real one.
  std::optional<ChildProcess> process;
  bool killed_here = false;

  // An exit status of 128 + a stop signal is not a failure: the ranks agreed to stop, and saved a checkpoint.
  bool failed() {
    const auto end = process->end();
    return end && (end->signal != 0 || (end->status != 0 && !asks_to_stop(end->status - 128)));
  }
};

using Ranks = std::deque<Rank>;

Variables shared_variables(const Node& node) {
  Variables variables = environment();
  variables["WORLD_SIZE"] = std::to_string(node.nodes * node.ranks);
  variables["LOCAL_WORLD_SIZE"] = std::to_string(node.ranks);
  if (node.nodes == 1) {
    variables.erase("GLOO_SOCKET_IFNAME");
  } else {
    variables.erase("TORCHELASTIC_USE_AGENT_STORE");
    variables["MASTER_ADDR"] = node.rendezvous.host;
    variables["MASTER_PORT"] = std::to_string(node.rendezvous.port);
  }
  return variables;
}

Ranks start(const Node& node, std::span<const std::string> arguments) {
  // One machine uses a file store, because a TCPStore does a DNS lookup for every connection, even on loopback.
  const Descriptor store = node.nodes == 1 ? Descriptor::in_memory() : Descriptor();
  const Descriptor null = Descriptor::null();
  // No rank inherits standard input or any other pipe, because each would read a different part of it.
  const ChildProcess::Command common{.program = std::filesystem::read_symlink("/proc/self/exe"),
                                     .arguments = {arguments.begin(), arguments.end()},
                                     .variables = shared_variables(node),
                                     .input = null.number()};
  Ranks ranks;
  for (int64_t local_rank = 0; local_rank < node.ranks; ++local_rank) {
    Rank& rank = ranks.emplace_back();
    rank.number = node.index * node.ranks + local_rank;
    ChildProcess::Command command = common;
    const auto hand_over = [&](const char* variable, int descriptor) {
      command.variables[variable] = std::to_string(descriptor);
      command.inherited.push_back(descriptor);
    };
    command.variables["RANK"] = std::to_string(rank.number);
    command.variables["LOCAL_RANK"] = std::to_string(local_rank);
    hand_over(kNoticesVariable, rank.notices.number());
    if (store) hand_over(kStoreVariable, store.number());
    if (local_rank > 0) {
      rank.errors = Descriptor::in_memory();
      command.output = null.number();
      command.errors = rank.errors.number();
    }
    rank.process.emplace(command);
  }
  return ranks;
}

// Forwards signals until all ranks have ended, and returns the stop signals that it forwarded.
std::vector<int> supervise(Ranks& ranks, const BlockedSignals& signals) {
  const auto send_all = [&](int signal) {
    for (const Rank& rank : ranks) rank.process->send(signal);
  };
  std::vector<int> forwarded;
  std::optional<Stopwatch> since_failure;
  while (!std::ranges::all_of(ranks, [](Rank& rank) { return rank.process->end().has_value(); })) {
    const int signal = signals.next();
    if (asks_to_stop(signal)) {
      forwarded.push_back(signal);
      send_all(signal);
    } else if (signal == SIGTSTP) {  // Ctrl-Z suspends the ranks and then this process, until `fg`.
      send_all(SIGSTOP);
      raise(SIGSTOP);
      send_all(SIGCONT);
    }
    if (!since_failure && std::ranges::any_of(ranks, &Rank::failed)) since_failure.emplace();
    if (!since_failure || since_failure->seconds() < kSecondsBeforeKill) continue;
    for (Rank& rank : ranks) rank.killed_here |= !rank.process->end();
    send_all(SIGKILL);
  }
  return forwarded;
}

std::string message_in(const Descriptor& file) {
  std::string text = file ? file.contents() : "";
  constexpr std::string_view kPrefix = "error: ";
  if (const size_t start = text.find(kPrefix); start != std::string::npos) text.erase(0, start + kPrefix.size());
  return text.erase(text.find_last_not_of('\n') + 1);
}

[[noreturn]] void throw_as(int status, const std::string& message) {
  if (status == 2) throw InputError("{}", message);
  throw Error("{}", message);
}

// Returns the exit status, or throws the failure. One failure makes the other ranks fail too, so this looks for the
// root cause: first a rank killed by a signal, then a rank's own error, then a notice about a rank on another machine.
int outcome(Ranks& ranks, const std::vector<int>& forwarded) {
  for (Rank& rank : ranks) {
    const int signal = rank.process->end()->signal;
    if (signal == 0 || rank.killed_here) continue;
    if (std::ranges::count(forwarded, signal) > 0) return 128 + signal;
    const std::string detail = signal == SIGKILL ? "the machine may be out of memory" : message_in(rank.errors);
    throw Error("rank {} was killed by signal {} ({}){}{}", rank.number, signal, strsignal(signal),
                detail.empty() ? "" : "; ", detail);
  }
  for (Rank& rank : ranks) {
    if (!rank.failed() || rank.killed_here || !message_in(rank.notices).empty()) continue;
    const int status = rank.process->end()->status;
    if (!rank.errors) return status;  // The first rank has printed its own message.
    const std::string message = message_in(rank.errors);
    if (message.empty()) throw Error("rank {} exited with status {}", rank.number, status);
    throw_as(status, status == 2 ? message : fmt::format("rank {}: {}", rank.number, message));
  }
  int status = 0;
  for (Rank& rank : ranks) {
    status = std::max(status, rank.killed_here ? 1 : rank.process->end()->status);
    if (const std::string notice = message_in(rank.notices); !notice.empty())
      throw_as(rank.process->end()->status, notice);
  }
  return status;
}

}  // namespace

std::optional<int> start_local_ranks(std::optional<int64_t> nproc, std::span<const std::string> arguments,
                                     const CountGpus& count_gpus) {
  // Signals are blocked first, so that any thread that the GPU driver starts inherits the mask.
  const BlockedSignals signals;
  const std::optional<Node> node = detect_node(nproc, environment(), count_gpus);
  if (!node) return std::nullopt;
  const NcclEnvironment nccl;  // Only this process has the real standard error for all of the ranks.
  Ranks ranks = start(*node, arguments);
  return outcome(ranks, supervise(ranks, signals));
}

}  // namespace graft::parallel
