// Detects lost ranks by heartbeats, so that a distributed run stops with a clear message and never hangs.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "parallel/launch.h"
#include "parallel/socket.h"

namespace graft::parallel {

// A thread that tracks whether the other ranks are alive, whatever they are computing. Each rank keeps a connection to
// rank 0, on which both send a heartbeat every second, and rank 0 relays what it learns.
//
// When a rank is lost, this thread prints which one and calls `end_process`. An exception couldn't do that in time: the
// main thread may be deep in a step, or in a collective that can't be cancelled. Ending abruptly is safe, because files
// are written atomically.
class Watch {
 public:
  // `layout` describes the parallel configuration. The run is stopped if two ranks give different ones.
  Watch(const Launch& launch, std::string layout, EndProcess end_process);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  // Takes rank 0's listening socket, or another rank's connection to it. Blocks until all ranks have connected, and
  // returns an address at which they can reach this machine.
  std::string meet(Socket socket);
  // Runs `wait`, which blocks on `ranks`. If it throws because one of them was lost, the user is told of that rank and
  // not of the exception.
  void wait_for(std::span<const int64_t> ranks, const std::function<void()>& wait);
  // Blocks until all ranks have finished. Launchers kill the rest when one rank exits, and rank 0 may still be saving.
  void finish();
  // Tells the other ranks to stop. Returns whether to print this rank's error, which is true for the first rank to
  // fail.
  bool fail();
  // Stops all the ranks with this message, for a fault that another thread of this rank has noticed.
  void stop_all(const std::string& message);

 private:
  struct Peer {
    Socket socket;
    std::optional<int64_t> rank;  // Unknown until the peer has sent "hello".
    double heard = 0;             // When its last line arrived.
  };

  void run();
  void poll_peer(Peer& peer);
  void handle_line(Peer& peer, const std::string& line);
  void admit(Peer& peer, int64_t rank, const std::string& layout);
  void record_outcome(const std::string& word, int64_t rank);
  void announce(const std::string& word);
  void check_arrivals();
  void check_progress();
  void tell_peers(const std::string& line) const;
  void stop(int status, const std::string& message);

  const Launch launch_;
  const std::string layout_;
  const EndProcess end_process_;
  const Descriptor errors_ = Descriptor::copy_of(2);  // Standard error, from before this rank was muted.

  std::mutex mutex_;
  std::condition_variable changed_;
  Socket listener_;
  std::vector<Peer> peers_;  // On rank 0, all the other ranks. On any other rank, only rank 0.
  // The clock of all the times here, in seconds. It advances only while this process runs, so a job that is suspended
  // as a whole doesn't time out when it resumes.
  double now_ = 0;
  double next_heartbeat_ = 0;
  bool said_waiting_ = false;
  std::optional<std::string> address_;  // Known once all ranks have connected.
  std::span<const int64_t> awaited_;    // The ranks that wait_for() is blocked on.
  double awaited_since_ = 0;
  std::map<int64_t, double> finished_;  // The time at which each finished rank did so.
  std::optional<int64_t> first_failed_;
  double first_failed_at_ = 0;
  bool failing_ = false;
  bool over_ = false;
  std::thread thread_;
};

}  // namespace graft::parallel
