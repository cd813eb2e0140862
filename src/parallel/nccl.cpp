// GPU collectives through NCCL's C interface. c10d's ProcessGroupNCCL is avoided for two reasons: its layout depends on
// the version of nccl.h, which may differ from the one LibTorch was compiled with, and its watchdog would compete with
// our Watch.
#include "parallel/nccl.h"

#include <ATen/cuda/CUDAEvent.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDAGuard.h>
#include <nccl.h>

#include <condition_variable>
#include <thread>

#include "base/error.h"

namespace graft::parallel {
namespace {

constexpr std::chrono::minutes kTimeToConnect{10};
constexpr int64_t kLargeMessageValues = 1 << 24;

std::string describe(ncclResult_t result) {
  return fmt::format("NCCL: {}: {}. Run with NCCL_DEBUG=WARN for more", ncclGetErrorString(result),
                     ncclGetLastError(nullptr));
}

void check(ncclResult_t result) {
  if (result != ncclSuccess) throw Error("{}", describe(result));
}

ncclDataType_t type_of(const at::Tensor& tensor) {
  constexpr std::pair<at::ScalarType, ncclDataType_t> kTypes[] = {
      {at::kFloat, ncclFloat}, {at::kBFloat16, ncclBfloat16}, {at::kHalf, ncclHalf}, {at::kDouble, ncclDouble},
      {at::kLong, ncclInt64},  {at::kInt, ncclInt32},         {at::kByte, ncclUint8}};
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == tensor.scalar_type()) return theirs;
  }
  throw Error("NCCL can't reduce tensors of {}", c10::toString(tensor.scalar_type()));
}

// Calls `check` on a thread of its own, once a second, for as long as the result lives.
std::jthread every_second(const std::function<void()>& check) {
  return std::jthread([check](const std::stop_token& stop) {
    std::mutex mutex;
    std::condition_variable_any wake;
    std::unique_lock lock(mutex);
    while (!wake.wait_for(lock, stop, std::chrono::seconds(1), [&] { return stop.stop_requested(); })) check();
  });
}

class NcclGroup final : public Group {
 public:
  NcclGroup(const Group& hosts, at::Device gpu, const OnFault& on_fault)
      : rank_(hosts.rank()),
        size_(hosts.size()),
        stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, gpu.index())) {
    const c10::cuda::CUDAGuard on_gpu(gpu);
    ncclUniqueId id{};
    if (rank_ == 0) check(ncclGetUniqueId(&id));
    // Broadcast the id by all-reduce: the other ranks contribute zeros.
    hosts.all_reduce(at::from_blob(&id, {sizeof(id)}, at::kByte));
    connect(id, on_fault);
    monitor_ = every_second([this, on_fault] {
      ncclResult_t state = ncclSuccess;
      const ncclResult_t asked = ncclCommGetAsyncError(communicator_, &state);
      if (asked != ncclSuccess || state != ncclSuccess) on_fault(describe(asked != ncclSuccess ? asked : state));
    });
  }
  NcclGroup(const NcclGroup&) = delete;
  NcclGroup& operator=(const NcclGroup&) = delete;
  ~NcclGroup() override {
    monitor_ = {};
    ncclCommDestroy(communicator_);
  }

  int64_t rank() const override { return rank_; }
  int64_t size() const override { return size_; }

  Wait start_all_reduce(const at::Tensor& partial) const override { return start_reduction(partial, ncclSum); }
  void all_reduce_max(const at::Tensor& values) const override { start_reduction(values, ncclMax)(); }

  Wait start_all_gather(const at::Tensor& flat) const override {
    return start(flat, [&] {
      return ncclAllGather(own_piece(flat), flat.data_ptr(), flat.nbytes() / size_, ncclUint8, communicator_, stream_);
    });
  }

  Wait start_reduce_scatter(const at::Tensor& flat, const Allocate& /*scratch*/) const override {
    return start(flat, [&] {
      return ncclReduceScatter(flat.data_ptr(), own_piece(flat), flat.numel() / size_, type_of(flat), ncclSum,
                               communicator_, stream_);
    });
  }

 private:
  // NCCL opens a link, and allocates its buffers, only when a collective first needs it. Which links those are depends
  // on the collective and its size. So each kind runs here, under the deadline, while the GPU's memory is still free.
  void connect(const ncclUniqueId& id, const OnFault& on_fault) {
    const std::jthread deadline = every_second([&, end = std::chrono::steady_clock::now() + kTimeToConnect] {
      if (std::chrono::steady_clock::now() < end) return;
      on_fault(fmt::format("NCCL didn't connect in {} minutes. Check NCCL_SOCKET_IFNAME, and run with NCCL_DEBUG=INFO",
                           kTimeToConnect.count()));
    });
    check(ncclCommInitRank(&communicator_, static_cast<int>(size_), id, static_cast<int>(rank_)));
    for (const int64_t values : {int64_t{1}, kLargeMessageValues / size_}) {
      const at::Tensor flat = at::zeros({values * size_}, at::device(stream_.device()).dtype(at::kFloat));
      start_reduction(flat, ncclSum)();
      start_all_gather(flat)();
      start_reduce_scatter(flat, {})();
    }
    stream_.synchronize();
  }

  void* own_piece(const at::Tensor& flat) const {
    return static_cast<char*>(flat.data_ptr()) + rank_ * (flat.nbytes() / size_);
  }

  Wait start_reduction(const at::Tensor& tensor, ncclRedOp_t operation) const {
    void* values = tensor.data_ptr();
    return start(tensor, [&] {
      return ncclAllReduce(values, values, tensor.numel(), type_of(tensor), operation, communicator_, stream_);
    });
  }

  // The returned Wait holds the tensor, so that the allocator can't reuse its memory for work that isn't ordered after
  // the collective.
  Wait start(const at::Tensor& tensor, const std::function<ncclResult_t()>& collective) const {
    const c10::cuda::CUDAGuard on_gpu(stream_.device());
    at::cuda::CUDAEvent ready;
    ready.record(c10::cuda::getCurrentCUDAStream());
    ready.block(stream_);
    check(collective());
    const auto done = std::make_shared<at::cuda::CUDAEvent>();
    done->record(stream_);
    return [tensor, done] { done->block(c10::cuda::getCurrentCUDAStream(tensor.device().index())); };
  }

  int64_t rank_, size_;
  c10::cuda::CUDAStream stream_;
  ncclComm_t communicator_ = nullptr;
  std::jthread monitor_;
};

}  // namespace

std::string nccl_version() {
  int code = 0;
  check(ncclGetVersion(&code));
  return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

std::unique_ptr<Group> connect_gpus(const Group& hosts, at::Device gpu, const OnFault& on_fault) {
  return std::make_unique<NcclGroup>(hosts, gpu, on_fault);
}

}  // namespace graft::parallel
