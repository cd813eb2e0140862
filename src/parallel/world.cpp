#include "parallel/world.h"

#include <c10/util/Logging.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/error.h"
#include "parallel/backend.h"
#include "parallel/watch.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

namespace graft::parallel {
namespace {

using Store = c10::intrusive_ptr<c10d::Store>;

constexpr int kOnlyFatal = 3;  // A level of c10 logs.
constexpr std::chrono::milliseconds kBetweenCalls{50};
// A launcher kills all ranks when one exits, so those that say nothing let the one that reports go first.
constexpr std::chrono::seconds kTimeToReport{1};

void discard(std::FILE* stream) {
  std::fflush(stream);
  dup2(Descriptor::null().number(), fileno(stream));
}

// While it lives, what is written to `stream` is discarded.
class Muted {
 public:
  explicit Muted(std::FILE* stream) : stream_(stream), before_(Descriptor::copy_of(fileno(stream))) { discard(stream); }
  Muted(const Muted&) = delete;
  Muted& operator=(const Muted&) = delete;
  ~Muted() {
    std::fflush(stream_);
    dup2(before_.number(), fileno(stream_));
  }

 private:
  std::FILE* stream_;
  Descriptor before_;
};

// Only the watch gives up: rank 0 may not have started, and its name may not resolve until it has.
Socket call_until_answered(const std::string& host, int port) {
  for (;; std::this_thread::sleep_for(kBetweenCalls)) {
    if (Socket socket = Socket::connect(host, port)) return socket;
  }
}

Store open_store(const Launch& launch) {
  const Meeting& meeting = launch.meeting;
  const auto timeout = 2 * launch.patience.arrival;  // The watch's limit comes first, and names the rank.
  if (meeting.file) {
    Store store = c10::make_intrusive<c10d::FileStore>(fmt::format("/proc/self/fd/{}", *meeting.file), launch.size);
    store->setTimeout(timeout);
    return store;
  }

  c10d::TCPStoreOptions options{.port = static_cast<uint16_t>(meeting.port), .waitWorkers = false, .timeout = timeout};
  std::string host = meeting.host;
  if (launch.rank == 0 && !meeting.served) {
    // Left to itself, the store would listen on every address. It closes the descriptor.
    options.isServer = true;
    options.masterListenFd = dup(Socket::listen(host, meeting.port).descriptor());
    if (!is_loopback(host)) host = kLoopback;
  } else if (!meeting.served) {
    host = call_until_answered(host, meeting.port).there().host;  // c10d's own retries come up to a minute apart.
  }
  const Store store = c10::make_intrusive<c10d::TCPStore>(host, options);
  // torchrun's store outlives a restart, and one script may run the program twice.
  const std::string job = "graft/" + meeting.job;
  const int64_t run = meeting.served ? store->add(fmt::format("{}/runs/{}", job, launch.rank), 1) : 1;
  return c10::make_intrusive<c10d::PrefixStore>(fmt::format("{}/{}", job, run), store);
}

// The socket for Watch::meet.
Socket open_watch(const Launch& launch, c10d::Store& store) {
  const std::string host = launch.local_size == launch.size ? kLoopback : launch.meeting.host;
  if (launch.rank == 0) {
    Socket listener = Socket::listen(host, 0);
    store.set("watch", std::to_string(listener.here().port));
    return listener;
  }
  const int port = std::stoi(store.get_to_str("watch"));
  if (Socket socket = Socket::connect(host, port)) return socket;
  throw Error("rank 0 doesn't answer at {}:{}: it has ended, or a firewall lets only the store's port through", host,
              port);
}

std::vector<int64_t> ranks_from(int64_t first, int64_t count, int64_t stride) {
  std::vector<int64_t> ranks(count);
  for (int64_t i = 0; i < count; ++i) ranks[i] = first + i * stride;
  return ranks;
}

// Leaks it on purpose: a back end's destructor waits for its collectives, which failed ranks will never complete.
void abandon(std::unique_ptr<Group>& group) {
#ifdef __SANITIZE_ADDRESS__
  __lsan_ignore_object(group.get());
#endif
  std::ignore = group.release();
}

}  // namespace

struct World::Parts {
  const int exceptions_at_start = std::uncaught_exceptions();
  std::optional<Watch> watch;
  std::optional<Muted> output, errors;
  Store store;
  std::unique_ptr<Group> all = std::make_unique<Group>();
  std::unique_ptr<Group> tensor = std::make_unique<Group>();
  std::unique_ptr<Group> data = std::make_unique<Group>();

  std::string meet(const Launch& launch) {
    try {
      store = open_store(launch);
      return watch->meet(open_watch(launch, *store));
    } catch (const c10::Error& error) {
      throw Error("rank 0's store at {}:{} was lost while the ranks met ({})", launch.meeting.host, launch.meeting.port,
                  error.what_without_backtrace());
    }
  }

  // Also runs when World's constructor throws.
  ~Parts() {
    if (!watch) return;
    if (std::uncaught_exceptions() == exceptions_at_start) {
      watch->finish();
      return;
    }
    for (auto* group : {&all, &tensor, &data}) abandon(*group);
    if (watch->fail()) return;
    errors.reset();
    dup2(Descriptor::null().number(), STDERR_FILENO);
    std::this_thread::sleep_for(kTimeToReport);
  }
};

World::World(const Launch& launch, int64_t tensor_size, EndProcess end_process) : parts_(std::make_unique<Parts>()) {
  Parts& parts = *parts_;
  std::string address;
  if (launch.size > 1) {
    // c10d logs each broken connection, with a stack trace.
    if (std::getenv("TORCH_CPP_LOG_LEVEL") == nullptr) FLAGS_caffe2_log_level = kOnlyFatal;
    parts.watch.emplace(launch,
                        fmt::format("one of {} ranks with a tensor-parallel size of {}", launch.size, tensor_size),
                        std::move(end_process));
    address = parts.meet(launch);
  }
  if (tensor_size < 1 || launch.size % tensor_size != 0) {
    throw InputError("--tensor-parallel-size is {}, which doesn't divide the number of ranks, {}; --nproc sets that",
                     tensor_size, launch.size);
  }
  if (launch.rank != 0) {
    parts.output.emplace(stdout);
    parts.errors.emplace(stderr);
  }

  const auto connect = [&](std::unique_ptr<Group>& group, const char* kind, std::vector<int64_t> members) {
    if (members.size() == 1) return;
    const Store own = c10::make_intrusive<c10d::PrefixStore>(fmt::format("{}/{}", kind, members[0]), parts.store);
    group = connect_group(own, std::move(members), launch.rank, address, *parts.watch);
  };
  const int64_t tensor_rank = launch.rank % tensor_size;
  connect(parts.all, "all", ranks_from(0, launch.size, 1));
  connect(parts.tensor, "tensor", ranks_from(launch.rank - tensor_rank, tensor_size, 1));
  connect(parts.data, "data", ranks_from(tensor_rank, launch.size / tensor_size, tensor_size));
}

World::~World() = default;

Groups World::groups() const { return {*parts_->all, *parts_->tensor, *parts_->data}; }

}  // namespace graft::parallel
