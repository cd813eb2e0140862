// Starts this machine's ranks, and stands for them: it takes their signals, and gives one message and one status.
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <deque>

#include "base/error.h"
#include "base/progress.h"
#include "base/signals.h"
#include "parallel/node.h"

namespace graft::parallel {
namespace {

// After a failure the others end by themselves, unless they are stopped or haven't met yet.
constexpr double kSecondsToFollow = 5;

bool asks_to_stop(int signal) { return signal == SIGPIPE || std::ranges::count(kStopSignals, signal) > 0; }

// While it lives, these signals wait to be taken.
class HeldSignals {
 public:
  HeldSignals() {
    sigemptyset(&held_);
    for (const int signal : kStopSignals) sigaddset(&held_, signal);
    for (const int signal : {SIGPIPE, SIGTSTP, SIGCHLD}) sigaddset(&held_, signal);
    pthread_sigmask(SIG_BLOCK, &held_, &before_);
  }
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;
  ~HeldSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

  // Negative if none comes in a tenth of a second.
  int next() const {
    const timespec wait{.tv_nsec = 100'000'000};
    return sigtimedwait(&held_, nullptr, &wait);
  }

 private:
  sigset_t held_{};
  sigset_t before_{};
};

struct Rank {
  int64_t number = 0;
  Descriptor notices = Descriptor::in_memory();  // Why it stopped, if another rank was the cause.
  Descriptor errors;                             // Its standard error. The first rank has the real one.
  std::optional<ChildProcess> process;
  bool killed_here = false;

  // A status of 128 + a signal that asks to stop means a checkpoint, on which the ranks have agreed.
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
    variables["MASTER_ADDR"] = node.meeting.host;
    variables["MASTER_PORT"] = std::to_string(node.meeting.port);
  }
  return variables;
}

Ranks start(const Node& node, std::span<const std::string> arguments) {
  // Not a TCPStore, which asks the name server about every connection, even on loopback.
  const Descriptor store = node.nodes == 1 ? Descriptor::in_memory() : Descriptor();
  const Descriptor null = Descriptor::null();
  // No rank gets standard input or another inherited pipe: each would read a different part of it.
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

// Returns once all have ended, with the signals that were passed on.
std::vector<int> supervise(Ranks& ranks, const HeldSignals& signals) {
  const auto send_all = [&](int signal) {
    for (const Rank& rank : ranks) rank.process->send(signal);
  };
  std::vector<int> passed_on;
  std::optional<Stopwatch> since_failure;
  while (!std::ranges::all_of(ranks, [](Rank& rank) { return rank.process->end().has_value(); })) {
    const int signal = signals.next();
    if (asks_to_stop(signal)) {
      passed_on.push_back(signal);
      send_all(signal);
    } else if (signal == SIGTSTP) {  // Ctrl-Z, until `fg`.
      send_all(SIGSTOP);
      raise(SIGSTOP);
      send_all(SIGCONT);
    }
    if (!since_failure && std::ranges::any_of(ranks, &Rank::failed)) since_failure.emplace();
    if (!since_failure || since_failure->seconds() < kSecondsToFollow) continue;
    for (Rank& rank : ranks) rank.killed_here |= !rank.process->end();
    send_all(SIGKILL);
  }
  return passed_on;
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

// One failure makes the others fail, so this looks for the cause: a death, then an error, then news from elsewhere.
int outcome(Ranks& ranks, const std::vector<int>& passed_on) {
  for (Rank& rank : ranks) {
    const int signal = rank.process->end()->signal;
    if (signal == 0 || rank.killed_here) continue;
    if (std::ranges::count(passed_on, signal) > 0) return 128 + signal;
    const std::string last_words = signal == SIGKILL ? "the machine may be out of memory" : message_in(rank.errors);
    throw Error("rank {} was killed by signal {} ({}){}{}", rank.number, signal, strsignal(signal),
                last_words.empty() ? "" : "; ", last_words);
  }
  for (Rank& rank : ranks) {
    if (!rank.failed() || rank.killed_here || !message_in(rank.notices).empty()) continue;
    const int status = rank.process->end()->status;
    if (!rank.errors) return status;  // It has said why.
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
  const HeldSignals signals;  // First, so that any thread that the GPUs' driver starts holds them too.
  const std::optional<Node> node = detect_node(nproc, environment(), count_gpus);
  if (!node) return std::nullopt;
  Ranks ranks = start(*node, arguments);
  return outcome(ranks, supervise(ranks, signals));
}

}  // namespace graft::parallel
