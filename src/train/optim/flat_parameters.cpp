#include "train/optim/flat_parameters.h"

#include <algorithm>

namespace graft::train {
namespace {

constexpr int64_t kBucketValues = 1 << 20;  // 4 MiB: enough to hide a message's latency.

auto treatment(const model::Parameter& parameter) {
  return std::tuple(!parameter.decays, parameter.split.axis >= 0, parameter.split.partial_gradient);
}

}  // namespace

FlatParameters::FlatParameters(std::vector<model::Parameter> parameters, const ops::Backend& backend,
                               parallel::Groups groups)
    : backend_(backend), groups_(groups), parameters_(std::move(parameters)) {
  std::ranges::stable_sort(parameters_, {}, [](const auto& each) { return std::pair(treatment(each), each.block); });
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const auto& [name, tensor, decays, split, block, is_mapped] = parameters_[i];
    const int64_t begin = offsets_.back();
    // The gradients outside the blocks are complete last, so they share no bucket with those of the blocks.
    if (i == 0 || treatment(parameters_[i]) != treatment(parameters_[i - 1]) ||
        begin - buckets_.back().begin >= kBucketValues || (block >= 0 && buckets_.back().block < 0))
      buckets_.push_back({begin, begin, block, split.axis >= 0, split.partial_gradient});
    buckets_.back().end = offsets_.emplace_back(begin + tensor->numel());
    if (decays) decaying_values_ = offsets_.back();
  }
  std::ranges::stable_sort(buckets_, std::greater(), &Bucket::block);

  const auto view = [&](const Tensor& flat, size_t i) {
    return flat.slice(0, offsets_[i], offsets_[i + 1]).view(parameters_[i].tensor->sizes());
  };
  // The weights move first, so that their old copies are gone before the other buffers exist.
  weights_ =
      at::empty({kernels::round_up(size(), groups.data.size())}, parameters_.at(0).tensor->options().dtype(at::kFloat));
  weights_.slice(0, size()).zero_();
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor old = data_of(*parameters_[i].tensor);
    *parameters_[i].tensor = data_of(view(weights_, i).copy_(old)).requires_grad_();
    formats::release_pages(old);
  }
  gradients_ = at::zeros(weights_.sizes(), weights_.options());
  for (size_t i = 0; i < parameters_.size(); ++i) parameters_[i].tensor->mutable_grad() = view(gradients_, i);
}

void FlatParameters::start_all_reduces(int64_t block) {
  while (waits_.size() < buckets_.size() && buckets_[waits_.size()].block >= block) {
    const Bucket& bucket = buckets_[waits_.size()];
    waits_.push_back(groups_.data.start_all_reduce(gradients_.slice(0, bucket.begin, bucket.end)));
  }
}

void FlatParameters::finish_all_reduces() {
  start_all_reduces(-1);
  for (const parallel::Group::Wait& wait : std::exchange(waits_, {})) wait();
  for (const Bucket& bucket : buckets_) {
    if (bucket.partial) groups_.tensor.all_reduce(gradients_.slice(0, bucket.begin, bucket.end));
  }
}

// A parameter that every tensor-parallel rank has whole is counted by rank 0 alone.
template <class Measure>
Tensor FlatParameters::total(const Tensor& flat, const Measure& measure) const {
  const Tensor sum = at::zeros({1}, flat.options().dtype(at::kDouble));
  for (const Bucket& bucket : buckets_) {
    if (bucket.sharded || groups_.tensor.rank() == 0) sum.add_(measure(flat.slice(0, bucket.begin, bucket.end)));
  }
  groups_.tensor.all_reduce(sum);
  return sum;
}

Tensor FlatParameters::norm(const Tensor& flat) const {
  return total(flat, [&](const Tensor& values) { return backend_.sum_of_squares(values); }).sqrt();
}

Tensor FlatParameters::zeros(const Tensor& flat) const {
  return total(flat, [](const Tensor& values) { return values.numel() - values.count_nonzero(); });
}

// Returns the values of parameter `index` that `flat` holds, and the same values within `parameter`, which has the
// shape of this rank's shard. They are all of it unless `flat` is one data-parallel rank's part of a buffer.
std::pair<Tensor, Tensor> FlatParameters::common_values(const Tensor& flat, size_t index,
                                                        const Tensor& parameter) const {
  const int64_t first = flat.numel() < weights_.numel() ? flat.numel() * groups_.data.rank() : 0;
  const int64_t begin = std::max(offsets_[index], first);
  const int64_t end = std::max(begin, std::min(offsets_[index + 1], first + flat.numel()));
  return {flat.slice(0, begin - first, end - first),
          parameter.view(-1).slice(0, begin - offsets_[index], end - offsets_[index])};
}

std::vector<formats::PlannedTensor> FlatParameters::by_name(const Tensor& flat, const std::string& prefix) const {
  std::vector<formats::PlannedTensor> tensors;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const model::Parameter& parameter = parameters_[i];
    const auto compute = [this, flat, i, &parameter] {
      const auto shape = parameter.tensor->sizes();
      if (flat.numel() == weights_.numel())
        return parameter.split.gather(flat.slice(0, offsets_[i], offsets_[i + 1]).view(shape), groups_.tensor);
      const Tensor part = at::zeros(shape, flat.options());
      const auto [from, to] = common_values(flat, i, part);
      to.copy_(from);
      groups_.data.all_reduce(part);
      return parameter.split.gather(part, groups_.tensor);
    };
    tensors.push_back({prefix + parameter.name, parameter.split.whole_shape(*parameter.tensor), at::kFloat, compute});
  }
  std::ranges::sort(tensors, {}, &formats::PlannedTensor::name);
  return tensors;
}

void FlatParameters::fill(const Tensor& flat, formats::NamedTensors saved, const fs::path& place,
                          const std::string& prefix) const {
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const auto& [name, tensor, decays, split, block, is_mapped] = parameters_[i];
    const Tensor whole = formats::take_tensor(saved, prefix + name, split.whole_shape(*tensor), place.string());
    const auto [to, from] = common_values(flat, i, split.shard_of(whole, groups_.tensor));
    to.copy_(from);
    formats::release_pages(whole);
  }
}

}  // namespace graft::train
