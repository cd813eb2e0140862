// GPU collectives through NCCL's C interface. c10d's ProcessGroupNCCL is avoided for two reasons: its layout depends on
// the version of nccl.h, which may differ from the one LibTorch was compiled with, and its watchdog would compete with
// our Watch.
#include "parallel/nccl.h"

#include <ATen/cuda/CUDAEvent.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAGuard.h>
#include <nccl.h>

#include "base/error.h"

namespace graft::parallel {
namespace {

void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  throw Error("NCCL: {}: {}. Run with NCCL_DEBUG=WARN for more", ncclGetErrorString(result), ncclGetLastError(nullptr));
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

class NcclGroup final : public Group {
 public:
  NcclGroup(const Group& hosts, at::Device gpu)
      : rank_(hosts.rank()),
        size_(hosts.size()),
        stream_(c10::cuda::getStreamFromPool(/*isHighPriority=*/true, gpu.index())) {
    const c10::cuda::CUDAGuard on_gpu(gpu);
    ncclUniqueId id{};
    if (rank_ == 0) check(ncclGetUniqueId(&id));
    // Broadcast the id by all-reduce: the other ranks contribute zeros.
    hosts.all_reduce(at::from_blob(&id, {sizeof(id)}, at::kByte));
    check(ncclCommInitRank(&communicator_, static_cast<int>(size_), id, static_cast<int>(rank_)));
  }
  NcclGroup(const NcclGroup&) = delete;
  NcclGroup& operator=(const NcclGroup&) = delete;
  ~NcclGroup() override { ncclCommDestroy(communicator_); }

  int64_t rank() const override { return rank_; }
  int64_t size() const override { return size_; }

  Wait start_all_reduce(const at::Tensor& partial) const override { return start_reduction(partial, ncclSum); }
  void all_reduce_max(const at::Tensor& values) const override { start_reduction(values, ncclMax)(); }

  void all_gather(const at::Tensor& flat) const override {
    auto* all = static_cast<char*>(flat.data_ptr());
    const size_t piece = flat.nbytes() / size_;
    start(flat, [&] { return ncclAllGather(all + rank_ * piece, all, piece, ncclUint8, communicator_, stream_); })();
  }

 private:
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
};

}  // namespace

std::string nccl_version() {
  int code = 0;
  check(ncclGetVersion(&code));
  return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

std::unique_ptr<Group> connect_gpus(const Group& hosts, at::Device gpu) {
  return std::make_unique<NcclGroup>(hosts, gpu);
}

}  // namespace graft::parallel
