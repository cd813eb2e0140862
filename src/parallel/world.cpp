#include "parallel/world.h"

#include <c10/util/Logging.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/error.h"
#include "base/spelling.h"
#include "parallel/backend.h"
#include "parallel/nccl_environment.h"
#include "parallel/watch.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

namespace graft::parallel {
namespace {

using Store = c10::intrusive_ptr<c10d::Store>;

constexpr int kOnlyFatal = 3;  // The c10 log level that shows only fatal errors.
constexpr std::chrono::milliseconds kRetryInterval{50};
// A launcher kills all ranks when one exits, so silent ranks wait this long for the one that prints the error.
constexpr std::chrono::seconds kTimeToReport{1};

void discard(std::FILE* stream) {
  std::fflush(stream);
  dup2(Descriptor::null().number(), fileno(stream));
}

// Discards what is written to `stream`, for as long as this object lives.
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

// Retries for ever; the Watch enforces the time limit. Rank 0 may not have started, and its host name may not resolve
// until it has.
Socket connect_with_retries(const std::string& host, int port) {
  for (;; std::this_thread::sleep_for(kRetryInterval)) {
    if (Socket socket = Socket::connect(host, port)) return socket;
  }
}

Store open_store(const Launch& launch) {
  const Rendezvous& rendezvous = launch.rendezvous;
  // Twice the Watch's limit, so that the Watch times out first: its message names the missing rank.
  const auto timeout = 2 * launch.timeouts.arrival;
  if (rendezvous.file) {
    Store store = c10::make_intrusive<c10d::FileStore>(fmt::format("/proc/self/fd/{}", *rendezvous.file), launch.size);
    store->setTimeout(timeout);
    return store;
  }

  c10d::TCPStoreOptions options{
      .port = static_cast<uint16_t>(rendezvous.port), .waitWorkers = false, .timeout = timeout};
  std::string host = rendezvous.host;
  if (launch.rank == 0 && !rendezvous.served) {
    // We open the socket, because the store would listen on every address. The store closes the descriptor.
    options.isServer = true;
    options.masterListenFd = dup(Socket::listen(host, rendezvous.port).descriptor());
    if (!is_loopback(host)) host = kLoopback;
  } else if (!rendezvous.served) {
    // Wait for rank 0 here, because c10d's own retries come up to a minute apart.
    host = connect_with_retries(host, rendezvous.port).peer_address().host;
  }
  const Store store = c10::make_intrusive<c10d::TCPStore>(host, options);
  // Keys get a prefix for each run, because torchrun's store outlives a restart and one script may run the program
  // twice.
  const std::string job = "graft/" + rendezvous.job;
  const int64_t run = rendezvous.served ? store->add(fmt::format("{}/runs/{}", job, launch.rank), 1) : 1;
  return c10::make_intrusive<c10d::PrefixStore>(fmt::format("{}/{}", job, run), store);
}

// Returns the socket for Watch::meet. Rank 0 listens on a free port and publishes it in the store; the others connect.
Socket open_watch(const Launch& launch, c10d::Store& store) {
  const std::string host = launch.local_size == launch.size ? kLoopback : launch.rendezvous.host;
  if (launch.rank == 0) {
    Socket listener = Socket::listen(host, 0);
    store.set("watch", std::to_string(listener.local_address().port));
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

// Leaks the group on purpose: a back end's destructor waits for its collectives, which failed ranks will never
// complete.
void abandon(std::unique_ptr<Group>& group) {
#ifdef __SANITIZE_ADDRESS__
  __lsan_ignore_object(group.get());
#endif
  std::ignore = group.release();
}

}  // namespace

struct World::Parts {
  const int exceptions_at_start = std::uncaught_exceptions();
  std::optional<NcclEnvironment> nccl;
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
      throw Error("rank 0's store at {}:{} was lost while the ranks met ({})", launch.rendezvous.host,
                  launch.rendezvous.port, error.what_without_backtrace());
    }
  }

  // This is Parts' destructor and not World's, so that it also runs when World's constructor throws.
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
    parts.nccl.emplace();
    // Silence c10d, which would log each broken connection with a stack trace.
    if (std::getenv("TORCH_CPP_LOG_LEVEL") == nullptr) FLAGS_caffe2_log_level = kOnlyFatal;
    parts.watch.emplace(launch,
                        fmt::format("one of {} ranks with a tensor-parallel size of {}", launch.size, tensor_size),
                        std::move(end_process));
    address = parts.meet(launch);
  }
  if (tensor_size < 1 || launch.size % tensor_size != 0) {
    throw InputError("{} is {}, which doesn't divide the number of ranks, {}; {} sets that",
                     spell("tensor-parallel-size"), tensor_size, launch.size, spell("nproc"));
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
