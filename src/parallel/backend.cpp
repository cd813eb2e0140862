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

  // On the CPU this is one in-place broadcast from each rank, because Gloo's all-gather copies the whole tensor.
  void all_gather(const at::Tensor& flat) const override {
    TORCH_CHECK(flat.numel() % size() == 0, "a tensor of ", flat.numel(), " can't be shared by ", size(), " ranks");
    if (flat.numel() == 0) return;
    if (flat.is_cuda()) return gpus(flat.device()).all_gather(memory_of(flat));
    const at::Tensor pieces = memory_of(flat).view(at::kByte).view({size(), -1});
    std::vector<Wait> waits;
    for (int64_t owner = 0; owner < size(); ++owner) {
      std::vector<at::Tensor> piece{pieces[owner]};
      c10d::BroadcastOptions options;
      options.rootRank = owner;
      waits.push_back(watched(backend_->broadcast(piece, options)));
    }
    for (const Wait& wait : waits) wait();
  }

 private:
  // Returns the NCCL group. It connects at first use, which is safe because all members make the same calls in order.
  const Group& gpus(at::Device own) const {
    if (!gpus_) gpus_ = connect_gpus(*this, own);
    return *gpus_;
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
