#include "parallel/backend.h"

#include <algorithm>
#include <cstdlib>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "base/error.h"
#include "parallel/nccl.h"

namespace graft::parallel {
namespace {

// The timeout of a collective. It matters only for a rank that is alive but never joins, since the Watch detects dead
// ranks. It is long because such a rank may be downloading a large model.
constexpr std::chrono::hours kLongestWait{6};

constexpr int kTags = 1 << 30;  // A tag tells an exchange's messages from those of the others that are in flight.

// A group over Gloo, whose threads run the collectives in the order they were started. GPU tensors go to NCCL instead.
class ConnectedGroup final : public Group {
 public:
  ConnectedGroup(c10::intrusive_ptr<c10d::Backend> backend, std::vector<int64_t> members, Watch& watch)
      : backend_(std::move(backend)), members_(std::move(members)), watch_(watch) {}

  int64_t rank() const override { return backend_->getRank(); }
  int64_t size() const override { return backend_->getSize(); }

  Wait start_all_reduce(const at::Tensor& partial) const override {
    if (partial.is_cuda()) return gpus(partial.device()).start_all_reduce(memory_of(partial));
    return start_reduction(partial, c10d::ReduceOp::SUM);
  }

  void all_reduce_max(const at::Tensor& values) const override {
    if (values.is_cuda()) return gpus(values.device()).all_reduce_max(memory_of(values));
    start_reduction(values, c10d::ReduceOp::MAX)();
  }

  // Gloo's own all-gather copies the whole tensor, so each rank sends its piece straight to each of the others.
  Wait start_all_gather(const at::Tensor& flat) const override {
    const at::Tensor pieces = pieces_of(flat);
    if (flat.is_cuda()) return gpus(flat.device()).start_all_gather(memory_of(flat));
    return start_exchange([&](int64_t) { return pieces[rank()]; }, [&](int64_t from) { return pieces[from]; });
  }

  // Gloo's own reduce-scatter is an all-reduce, which sends twice as much. The terms are added in the ranks' order.
  Wait start_reduce_scatter(const at::Tensor& flat, const Allocate& scratch) const override {
    const at::Tensor pieces = pieces_of(flat);
    if (flat.is_cuda()) return gpus(flat.device()).start_reduce_scatter(memory_of(flat), scratch);
    const at::Tensor own = pieces[rank()];
    const at::Tensor terms = scratch((size() - 1) * static_cast<int64_t>(own.nbytes()))
                                 .view(own.scalar_type())
                                 .view({size() - 1, own.numel()});
    const Wait exchanged = start_exchange([&](int64_t to) { return pieces[to]; },
                                          [&](int64_t from) { return terms[from < rank() ? from : from - 1]; });
    return [exchanged, own, terms] {
      exchanged();
      for (const at::Tensor& term : terms.unbind()) own.add_(term);
    };
  }

 private:
  using ForRank = std::function<at::Tensor(int64_t rank)>;

  // Returns the NCCL group. It connects at first use, which is safe because all members make the same calls in order.
  const Group& gpus(at::Device own) const {
    if (!gpus_) gpus_ = connect_gpus(*this, own, [this](const std::string& fault) { watch_.stop_all(fault); });
    return *gpus_;
  }

  at::Tensor pieces_of(const at::Tensor& flat) const {
    TORCH_CHECK(flat.numel() % size() == 0, "a tensor of ", flat.numel(), " can't be shared by ", size(), " ranks");
    return memory_of(flat).view({size(), flat.numel() / size()});
  }

  // Sends one tensor to each other rank, and receives one of the same size from each.
  Wait start_exchange(const ForRank& sent_to, const ForRank& received_from) const {
    const int tag = next_tag_ = (next_tag_ + 1) % kTags;
    std::vector<Wait> waits;
    // Gloo throws here if a connection has already broken.
    watch_.wait_for(members_, [&] {
      for (int64_t distance = 1; distance < size(); ++distance) {
        const auto to = static_cast<int>((rank() + distance) % size());
        const auto from = static_cast<int>((rank() + size() - distance) % size());
        std::vector<at::Tensor> sent{sent_to(to)}, received{received_from(from)};
        if (sent[0].numel() == 0) return;
        waits.push_back(watched(backend_->recv(received, from, tag)));
        waits.push_back(watched(backend_->send(sent, to, tag)));
      }
    });
    return [waits] {
      for (const Wait& wait : waits) wait();
    };
  }

  // Returns a flat view. Gloo and NCCL both take raw memory, and would silently ignore strides.
  static at::Tensor memory_of(const at::Tensor& tensor) {
    TORCH_CHECK(tensor.is_contiguous(), "a collective needs a contiguous tensor");
    return tensor.detach().as_strided({tensor.numel()}, {1});
  }

  Wait start_reduction(const at::Tensor& tensor, c10d::ReduceOp::RedOpType operation) const {
    std::vector<at::Tensor> tensors{memory_of(tensor)};
    c10d::AllreduceOptions options;
    options.reduceOp = operation;
    return watched(backend_->allreduce(tensors, options));
  }

  Wait watched(c10::intrusive_ptr<c10d::Work> work) const {
    return [this, work = std::move(work)] { watch_.wait_for(members_, [&] { work->wait(); }); };
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
  std::vector<int64_t> members_;
  Watch& watch_;
  mutable std::unique_ptr<Group> gpus_;
  mutable int next_tag_ = 0;
};

c10::intrusive_ptr<c10d::ProcessGroupGloo::Options> gloo_options(const std::string& address) {
  using Gloo = c10d::ProcessGroupGloo;
  const char* interfaces = std::getenv("GLOO_SOCKET_IFNAME");
  if (interfaces == nullptr || *interfaces == '\0') {
    auto options = Gloo::Options::create(kLongestWait);
    options->devices.push_back(Gloo::createDeviceForHostname(address));
    return options;
  }
  try {
    return Gloo::Options::create_default(kLongestWait);
  } catch (const std::exception&) {
    throw InputError("GLOO_SOCKET_IFNAME is '{}', but this machine has no such interface with an address", interfaces);
  }
}

}  // namespace

std::unique_ptr<Group> connect_group(const c10::intrusive_ptr<c10d::Store>& store, std::vector<int64_t> members,
                                     int64_t rank, const std::string& address, Watch& watch) {
  const auto options = gloo_options(address);
  const auto place = static_cast<int>(std::ranges::find(members, rank) - members.begin());
  c10::intrusive_ptr<c10d::Backend> backend;
  watch.wait_for(members, [&] {
    backend = c10::make_intrusive<c10d::ProcessGroupGloo>(store, place, static_cast<int>(members.size()), options);
  });
  return std::make_unique<ConnectedGroup>(std::move(backend), std::move(members), watch);
}

}  // namespace graft::parallel
