#include "server/http/dispatcher.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <deque>
#include <list>
#include <map>
#include <span>
#include <thread>

#include "base/error.h"

namespace graft::server {
namespace {

// The usual 8 MiB for each of several hundred requests would exhaust a limit on address space.
constexpr size_t kRequestStackBytes = 512 << 10;
constexpr size_t kMostIdleConnections = 8192;
// GETs may use this many threads beyond the limit, so that /health and /metrics never queue behind uploads.
constexpr size_t kThreadsForGets = 32;
// A request that is younger than this isn't interrupted to make room, since any upload waits for its client briefly.
constexpr std::chrono::milliseconds kMinAgeToInterrupt{500};

// Raises this process's limit on descriptors, which is often 1,024, and returns how many connections it then allows.
size_t allowed_connections(size_t wanted) {
  constexpr rlim_t kForFiles = 128;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::clamp<rlim_t>(wanted + kForFiles, limit.rlim_cur, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::min<rlim_t>(wanted, limit.rlim_cur - std::min(kForFiles, limit.rlim_cur / 2));
}

}  // namespace

class Dispatcher::Loop {
 public:
  Loop(int listening_socket, Limits limits, Answer answer)
      : listening_socket_(listening_socket),
        limits_(limits),
        most_connections_(allowed_connections(limits.threads + kMostIdleConnections)),
        answer_(std::move(answer)) {
    if (fcntl(listening_socket_, F_SETFL, O_NONBLOCK) != 0 || !watch(listening_socket_) || !watch(wake_up_.number()))
      throw Error("the server can't watch its port: {}", std::generic_category().message(errno));
    thread_ = std::thread([this] { run(); });
  }

  ~Loop() {
    stopping_ = true;
    eventfd_write(wake_up_.number(), 1);
    thread_.join();
    for (const Request& request : running_) request.connection->interrupt();
    for (const Request& request : running_) pthread_join(request.thread, nullptr);
  }

 private:
  using Clock = Connection::Clock;
  using Client = std::unique_ptr<Connection>;

  struct Request {
    Loop& loop;
    Client connection;
    pthread_t thread{};
    bool keeps_connection = false;
    std::atomic<bool> is_done = false;
  };

  void run() {
    std::array<epoll_event, 64> events{};
    for (auto next_sweep = Clock::now(); !stopping_;) try {
        const int milliseconds = queued_.empty() ? 1000 : 50;
        const int count = std::max(0, epoll_wait(epoll_.number(), events.data(), events.size(), milliseconds));
        for (const epoll_event& event : std::span(events).first(count)) handle(event.data.fd);
        start_requests();
        if (const auto now = Clock::now(); now >= next_sweep) {
          std::erase_if(idle_, [&](const auto& entry) { return entry.second->deadline() <= now; });
          next_sweep = now + std::chrono::milliseconds(500);
        }
      } catch (const std::bad_alloc&) {
        // Free memory by dropping the idle clients, which have nothing under way and can connect again.
        idle_.clear();
      }
  }

  // Adds a descriptor to the epoll set. Closing it removes it again.
  bool watch(int descriptor) const {
    epoll_event event{.events = EPOLLIN, .data = {.fd = descriptor}};
    return epoll_ctl(epoll_.number(), EPOLL_CTL_ADD, descriptor, &event) == 0;
  }

  void handle(int descriptor) {
    if (descriptor == listening_socket_) return accept_clients();
    if (descriptor == wake_up_.number()) return collect_finished();
    const auto found = idle_.find(descriptor);
    if (found == idle_.end()) return;
    if (!found->second->receive()) {
      idle_.erase(found);
    } else if (found->second->has_headers()) {
      epoll_ctl(epoll_.number(), EPOLL_CTL_DEL, descriptor, nullptr);
      await_request(std::move(idle_.extract(found).mapped()));
    }
  }

  void await_request(Client client) {
    if (client->has_headers()) {
      const auto place = client->is_get() ? queued_.begin() : queued_.end();
      queued_.insert(place, std::move(client));
    } else if (const int socket = client->socket(); watch(socket)) {
      idle_.emplace(socket, std::move(client));
    }
  }

  // Accepts only a few at a time, so that a flood of new connections doesn't delay requests on the open ones.
  void accept_clients() {
    for (int accepted = 0; accepted < 32; ++accepted) {
      Descriptor socket(accept4(listening_socket_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
      if (!socket) {
        const bool lacks_resources = errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM;
        if (lacks_resources && !make_room()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
        return;
      }
      if (idle_.size() + queued_.size() + running_.size() >= most_connections_ && !make_room()) continue;
      const int on = 1;
      setsockopt(socket.number(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
      auto client = std::make_unique<Connection>(std::move(socket));
      if (client->receive()) await_request(std::move(client));
    }
  }

  // Closes an idle connection, or else the last in the queue. Returns false if every connection is being answered.
  bool make_room() {
    if (!idle_.empty()) {
      idle_.erase(std::ranges::min_element(idle_, {}, [](const auto& entry) { return entry.second->deadline(); }));
    } else if (!queued_.empty()) {
      queued_.pop_back();
    } else {
      return false;
    }
    return true;
  }

  void start_requests() {
    // A quarter of the connections are reserved for the queue, since only a queued request makes slow clients give way.
    const size_t threads = std::min(limits_.threads, most_connections_ * 3 / 4);
    while (!queued_.empty() && running_.size() < threads + (queued_.front()->is_get() ? kThreadsForGets : 0)) {
      Request& request = running_.emplace_back(*this, std::move(queued_.front()));
      request.connection->begin_request(limits_.request_bytes);
      if (!start_thread(request)) {  // The system has no more threads, so the request keeps its place in the queue.
        queued_.front() = std::move(request.connection);
        running_.pop_back();
        break;
      }
      queued_.pop_front();
    }
    interrupt_slow_clients(queued_.size());
  }

  // This uses pthreads because std::thread can't be given a stack size.
  static bool start_thread(Request& request) {
    const auto answer = [](void* argument) -> void* {
      Request& own = *static_cast<Request*>(argument);
      try {
        own.keeps_connection = own.loop.answer_(*own.connection);
      } catch (const std::exception&) {
        own.keeps_connection = false;
      }
      own.is_done = true;
      eventfd_write(own.loop.wake_up_.number(), 1);
      return nullptr;
    };
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, kRequestStackBytes);
    const bool started = pthread_create(&request.thread, &attributes, answer, &request) == 0;
    pthread_attr_destroy(&attributes);
    return started;
  }

  // Interrupts requests that are blocked on their clients, until `wanted` threads are about to end or none is left.
  void interrupt_slow_clients(size_t wanted) {
    const auto now = Clock::now();
    for (const Request& request : running_) {  // The oldest come first.
      Connection& connection = *request.connection;
      if (wanted == 0 || now - connection.request_began() < kMinAgeToInterrupt) return;
      if (connection.is_waiting()) connection.interrupt();
      if (connection.is_interrupted()) --wanted;
    }
  }

  void collect_finished() {
    eventfd_t count = 0;
    eventfd_read(wake_up_.number(), &count);
    for (auto request = running_.begin(); request != running_.end();) {
      if (!request->is_done) {
        ++request;
        continue;
      }
      pthread_join(request->thread, nullptr);
      Client client = std::move(request->connection);
      const bool keep_alive = request->keeps_connection;
      request = running_.erase(request);
      client->end_request(keep_alive);
      await_request(std::move(client));
    }
  }

  const int listening_socket_;
  const Limits limits_;
  const size_t most_connections_;
  const Answer answer_;
  const Descriptor epoll_{epoll_create1(EPOLL_CLOEXEC)};
  // Wakes the loop when a request ends, and to stop it.
  const Descriptor wake_up_{eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};

  // Each connection is in exactly one of these three, which only the loop's thread changes.
  std::map<int, Client> idle_;  // Keyed by socket. Waiting for a request's headers.
  std::deque<Client> queued_;   // Waiting for a thread.
  std::list<Request> running_;

  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

Dispatcher::Dispatcher(int listening_socket, Limits limits, Answer answer)
    : loop_(std::make_unique<Loop>(listening_socket, limits, std::move(answer))) {}

Dispatcher::~Dispatcher() = default;

}  // namespace graft::server
