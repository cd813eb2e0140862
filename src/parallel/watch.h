#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "parallel/launch.h"
#include "parallel/socket.h"

namespace graft::parallel {

// A thread that knows whether the other ranks are alive, whatever they are computing. Each rank keeps a connection
// to rank 0, on which both say something every second, and rank 0 passes on what it learns.
//
// When a rank is lost, this thread names it and calls `end_process`. An exception couldn't do that in time: the main
// thread may be deep in a step, or in a collective that can't be cancelled. Files are written atomically, so it is
// safe.
class Watch {
 public:
  // Ranks whose `layout` differs are refused.
  Watch(const Launch& launch, std::string layout, EndProcess end_process);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

  // Takes rank 0's listening socket, or another rank's connection to it. Returns once all have come, with an address
  // at which they can reach this machine.
  std::string meet(Socket socket);
  // Runs `wait`, which needs `ranks`. If it throws because one was lost, that rank is named instead.
  void wait_for(std::span<const int64_t> ranks, const std::function<void()>& wait);
  // Returns once all have finished: launchers kill the rest when one exits, and rank 0 may still be saving.
  void finish();
  // Stops the others. Returns whether to show this rank's error, which is so for the first that failed.
  bool fail();

 private:
  struct Peer {
    Socket socket;
    std::optional<int64_t> rank;  // None until it has said.
    double heard = 0;
  };

  void run();
  void listen_to(Peer& peer);
  void hear(Peer& peer, const std::string& line);
  void admit(Peer& peer, int64_t rank, const std::string& layout);
  void take_news(const std::string& word, int64_t rank);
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
  std::vector<Peer> peers_;  // For rank 0 all the others, and for them rank 0.
  // In seconds for which this process has been running, so a job that is suspended as a whole loses no rank.
  double now_ = 0;
  double next_sign_ = 0;
  bool said_waiting_ = false;
  std::optional<std::string> address_;  // Known once all have come.
  std::span<const int64_t> awaited_;
  double awaited_since_ = 0;
  std::map<int64_t, double> finished_;  // Who, and when.
  std::optional<int64_t> first_failed_;
  double first_failed_at_ = 0;
  bool failing_ = false;
  bool over_ = false;
  std::thread thread_;
};

}  // namespace graft::parallel
