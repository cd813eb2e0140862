// Ranks exchange these lines, each of the form "WORD NUMBER [TEXT]":
//   hello RANK LAYOUT      sent to rank 0 on connecting
//   start 0 ADDRESS        sent by rank 0 once all ranks have connected
//   alive RANK             the heartbeat, sent both ways every second
//   finished RANK          sent to rank 0, which relays it to all
//   failed RANK            sent to rank 0, which relays only the first failure
//   stop STATUS MESSAGE    sent by any rank that finds that the run can't go on; rank 0 relays it
#include "parallel/watch.h"

#include <fmt/ranges.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <sstream>

#include "base/error.h"
#include "base/progress.h"

namespace graft::parallel {
namespace {

constexpr int kTickMilliseconds = 50;
constexpr double kHeartbeatSeconds = 1;
constexpr double kSecondsBeforeMention = 10;  // After this, the user is told which ranks are still missing.

double seconds(std::chrono::seconds time) { return static_cast<double>(time.count()); }

// How long a rank gets to fail by itself after another has. Bad input stops every rank at about the same place, and
// then one message is enough.
double seconds_to_fail_too(const Timeouts& timeouts) { return seconds(timeouts.silence) / 3; }

std::string name_ranks(std::span<const int64_t> ranks) {
  constexpr size_t kMostNamed = 8;
  const std::string more = ranks.size() > kMostNamed ? fmt::format(" and {} more", ranks.size() - kMostNamed) : "";
  return fmt::format("rank{} {}{}", ranks.size() == 1 ? "" : "s",
                     fmt::join(ranks.first(std::min(ranks.size(), kMostNamed)), ", "), more);
}

void write_line(int descriptor, const std::string& line) {
  // On a terminal, the escape sequence first erases any progress bar.
  dprintf(descriptor, "%s%s\n", isatty(descriptor) == 1 ? "\r\033[K" : "", line.c_str());
}

}  // namespace

Watch::Watch(const Launch& launch, std::string layout, EndProcess end_process)
    : launch_(launch), layout_(std::move(layout)), end_process_(std::move(end_process)), thread_([this] { run(); }) {}

Watch::~Watch() {
  {
    const std::lock_guard lock(mutex_);
    over_ = true;
  }
  thread_.join();
}

std::string Watch::meet(Socket socket) {
  std::unique_lock lock(mutex_);
  if (launch_.rank == 0) {
    listener_ = std::move(socket);
  } else {
    socket.send(fmt::format("hello {} {}", launch_.rank, layout_));
    peers_.push_back({std::move(socket), 0, now_});
  }
  changed_.wait(lock, [&] { return address_.has_value(); });
  return *address_;
}

void Watch::wait_for(std::span<const int64_t> ranks, const std::function<void()>& wait) {
  const auto await = [&](std::span<const int64_t> awaited) {
    const std::lock_guard lock(mutex_);
    awaited_ = awaited;
    awaited_since_ = now_;
  };
  await(ranks);
  try {
    wait();
  } catch (const std::exception& error) {
    await({});
    // The broken connection may be to a healthy rank that is stopping because a third was lost. Give the watch thread
    // time to find the lost rank, in which case it ends the process during this sleep.
    std::this_thread::sleep_for(launch_.timeouts.silence + std::chrono::seconds(3));
    const std::string_view cause = error.what();
    throw Error("{} are alive, but can't exchange data; check the network between them ({})", name_ranks(ranks),
                cause.substr(0, cause.find('\n')));
  }
  await({});
}

void Watch::finish() {
  std::unique_lock lock(mutex_);
  announce("finished");
  changed_.wait(lock, [&] { return over_; });
}

bool Watch::fail() {
  std::unique_lock lock(mutex_);
  failing_ = true;
  if (!address_) return true;
  announce("failed");
  changed_.wait(lock, [&] { return first_failed_ || over_; });
  // Under start_local_ranks every rank prints its error, and the parent chooses which to show.
  return launch_.notices || first_failed_.value_or(launch_.rank) == launch_.rank;
}

void Watch::stop_all(const std::string& message) {
  const std::lock_guard lock(mutex_);
  stop(1, fmt::format("rank {}: {}", launch_.rank, message));
}

void Watch::run() {
  std::unique_lock lock(mutex_);
  while (!over_) {
    std::vector<pollfd> sockets{{listener_.descriptor(), POLLIN}};
    for (const Peer& peer : peers_) sockets.push_back({peer.socket.descriptor(), POLLIN});
    const Stopwatch tick;
    lock.unlock();
    poll(sockets.data(), sockets.size(), kTickMilliseconds);
    lock.lock();
    now_ += std::min(tick.seconds(), kHeartbeatSeconds);

    while (Socket caller = listener_ ? listener_.accept() : Socket()) peers_.push_back({std::move(caller), {}, now_});
    for (Peer& peer : peers_) poll_peer(peer);
    std::erase_if(peers_, [](const Peer& peer) { return !peer.socket; });
    if (now_ >= next_heartbeat_) {
      tell_peers(fmt::format("alive {}", launch_.rank));
      next_heartbeat_ = now_ + kHeartbeatSeconds;
    }
    address_ ? check_progress() : check_arrivals();
    changed_.notify_all();
  }
}

void Watch::poll_peer(Peer& peer) {
  for (const std::string& line : peer.socket.receive()) handle_line(peer, line);
  const bool silent = now_ - peer.heard > seconds(launch_.timeouts.silence);
  if (peer.socket && !silent) return;
  const bool may_leave = !peer.rank || first_failed_ || std::ssize(finished_) == launch_.size;
  if (may_leave) {
    peer.socket = Socket();
  } else if (peer.socket) {
    stop(1, fmt::format("rank {} has been silent for {} seconds: its machine or the network is down, or it was stopped",
                        *peer.rank, launch_.timeouts.silence.count()));
  } else {
    stop(1, fmt::format("rank {} was lost: its process was killed or crashed", *peer.rank));
  }
}

void Watch::handle_line(Peer& peer, const std::string& line) {
  std::istringstream words(line);
  std::string word;
  std::string text;
  int64_t number = 0;
  if (!(words >> word >> number)) return;
  std::getline(words >> std::ws, text);
  if (!peer.rank && word == "hello" && !address_) admit(peer, number, text);
  if (!peer.rank) return;  // Ignore a connection that isn't a rank's, such as a port scan.

  peer.heard = now_;
  if (word == "start") {
    // On rank 0's machine this connection may be over loopback, which other machines can't use. Take rank 0's address
    // then.
    const std::string own = peer.socket.local_address().host;
    address_ = is_loopback(own) ? text : own;
  } else if (word == "stop") {
    stop(static_cast<int>(number), text);
  } else if (word == "finished" || word == "failed") {
    record_outcome(word, number);
  }
}

void Watch::admit(Peer& peer, int64_t rank, const std::string& layout) {
  const bool taken = std::ranges::count(peers_, std::optional(rank), &Peer::rank) > 0;
  peer.rank = rank;
  if (layout != layout_)
    stop(2, fmt::format("rank {} was started as {}, but rank 0 as {}; start them all alike", rank, layout, layout_));
  if (taken) stop(2, fmt::format("two processes were started as rank {}; give each a rank of its own", rank));
}

void Watch::record_outcome(const std::string& word, int64_t rank) {
  if (first_failed_) return;
  if (launch_.rank == 0) tell_peers(fmt::format("{} {}", word, rank));
  if (word == "finished") {
    finished_[rank] = now_;
  } else {
    first_failed_ = rank;
    first_failed_at_ = now_;
  }
}

// An announcement takes effect only when rank 0 has it, so all ranks see announcements in the same order.
void Watch::announce(const std::string& word) {
  launch_.rank == 0 ? record_outcome(word, 0) : tell_peers(fmt::format("{} {}", word, launch_.rank));
}

void Watch::check_arrivals() {
  std::vector<bool> here(launch_.size);
  here[launch_.rank] = true;
  std::string address;
  for (const Peer& peer : peers_) {
    if (!peer.rank || *peer.rank < 0 || *peer.rank >= launch_.size) continue;
    here[*peer.rank] = true;
    if (address.empty() || is_loopback(address)) address = peer.socket.local_address().host;
  }
  std::vector<int64_t> missing;
  for (int64_t rank = 0; rank < (launch_.rank == 0 ? launch_.size : 1); ++rank) {
    if (!here[rank]) missing.push_back(rank);
  }

  if (missing.empty()) {
    if (launch_.rank != 0) return;  // Only rank 0 knows who else is missing, and it will send "start".
    tell_peers("start 0 " + address);
    address_ = address;
    listener_ = Socket();
    return;
  }
  const Rendezvous& rendezvous = launch_.rendezvous;
  const std::string place = rendezvous.file ? rendezvous.host : fmt::format("{}:{}", rendezvous.host, rendezvous.port);
  const std::string limit = format_duration(seconds(launch_.timeouts.arrival));
  if (now_ > seconds(launch_.timeouts.arrival)) {
    stop(1, fmt::format("{} didn't come to {} within {}; check that every rank was started and can reach that address",
                        name_ranks(missing), place, limit));
  } else if (now_ > kSecondsBeforeMention && launch_.local_rank == 0 && !std::exchange(said_waiting_, true)) {
    write_line(errors_.number(), fmt::format("waiting up to {} for {} at {}", limit, name_ranks(missing), place));
  }
}

void Watch::check_progress() {
  if (first_failed_) {
    if (launch_.notices || now_ - first_failed_at_ > seconds_to_fail_too(launch_.timeouts))
      stop(1, fmt::format("rank {} failed; its own message says why", *first_failed_));
    return;
  }
  // Rank 0 disconnects last, so that its last line can't be lost.
  if (std::ssize(finished_) == launch_.size) over_ |= launch_.rank != 0 || peers_.empty();
  for (const int64_t rank : awaited_) {
    const auto finished = finished_.find(rank);
    if (finished == finished_.end()) continue;
    if (now_ - std::max(finished->second, awaited_since_) > seconds(launch_.timeouts.silence)) {
      stop(1, fmt::format("rank {} finished while rank {} still waited for it; give all the same options and files",
                          rank, launch_.rank));
    }
  }
}

void Watch::tell_peers(const std::string& line) const {
  for (const Peer& peer : peers_) peer.socket.send(line);
}

void Watch::stop(int status, const std::string& message) {
  if (!first_failed_) tell_peers(fmt::format("stop {} {}", status, message));
  over_ = true;
  if (failing_) return;  // The main thread is on its way out, with an error of its own.
  write_line(launch_.notices.value_or(errors_.number()), "error: " + message);
  end_process_(status);
}

}  // namespace graft::parallel
