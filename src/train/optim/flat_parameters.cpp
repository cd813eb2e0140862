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
                               parallel::Groups groups, std::shared_ptr<model::FullySharded> sharded)
    : backend_(backend),
      groups_(groups),
      parameters_(std::move(parameters)),
      sharded_(std::move(sharded)),
      places_(parameters_.size()) {
  std::ranges::stable_sort(parameters_, {}, [](const auto& each) { return std::pair(treatment(each), each.block); });
  move_into_buffers(kernels::round_up(lay_out_whole_parameters(lay_out_shards()), groups.data.size()));
}

// The shards come first, since they are all of matrices, which decay. Returns where they end.
int64_t FlatParameters::lay_out_shards() {
  if (!sharded_) return 0;
  std::map<const model::FullySharded::Flat*, size_t> shard_of_flat;
  for (const model::FullySharded::Flat& flat : sharded_->flats()) {
    if (!flat.trains()) continue;
    shard_of_flat[&flat] = shards_.size();
    const int64_t begin = std::exchange(decaying_values_, decaying_values_ + flat.shard.numel());
    shards_.push_back(
        {begin, decaying_values_, -1, flat.is_tensor_parallel, flat.has_partial_gradient, flat.shard.numel()});
  }
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const auto own = sharded_->own_part(*parameters_[i].tensor);
    if (!own) continue;
    TORCH_INTERNAL_ASSERT(parameters_[i].decays);
    Bucket& shard = shards_[shard_of_flat.at(own->flat)];
    const int64_t begin = shard.begin + own->first_in_shard;
    places_[i] = {begin, begin + own->count, own->first_in_matrix, /*is_fully_sharded=*/true};
    shard.padding -= own->count;
  }
  return decaying_values_;
}

// Places them from `offset` on, and returns where they end.
int64_t FlatParameters::lay_out_whole_parameters(int64_t offset) {
  const model::Parameter* previous = nullptr;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (places_[i].is_fully_sharded) continue;
    const auto& [name, tensor, decays, split, block, is_mapped] = parameters_[i];
    // The gradients outside the blocks are complete last, so they share no bucket with those of the blocks.
    if (previous == nullptr || treatment(parameters_[i]) != treatment(*previous) ||
        offset - buckets_.back().begin >= kBucketValues || (block >= 0 && buckets_.back().block < 0))
      buckets_.push_back({offset, offset, block, split.axis >= 0, split.partial_gradient});
    places_[i] = {offset, offset + tensor->numel()};
    offset = buckets_.back().end = places_[i].end;
    if (decays) decaying_values_ = offset;
    previous = &parameters_[i];
  }
  std::ranges::stable_sort(buckets_, std::greater(), &Bucket::block);
  return offset;
}

// The weights move first, so that their old copies are gone before the other buffers exist.
void FlatParameters::move_into_buffers(int64_t size) {
  const auto for_each_shard = [&](const auto& visit) {
    if (!sharded_) return;
    auto shard = shards_.begin();
    for (model::FullySharded::Flat& flat : sharded_->flats()) {
      if (flat.trains()) visit(flat, *shard++);
    }
  };
  const auto for_each_whole_parameter = [&](const auto& visit) {
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (!places_[i].is_fully_sharded) visit(*parameters_[i].tensor, places_[i]);
    }
  };
  const auto part = [](const Tensor& buffer, const auto& place) { return buffer.slice(0, place.begin, place.end); };

  weights_ = at::empty({size}, parameters_.at(0).tensor->options().dtype(at::kFloat));
  weights_.slice(0, -groups_.data.size()).zero_();  // Any padding lies among these.
  for_each_shard([&](auto& flat, const Bucket& shard) { flat.shard = part(weights_, shard).copy_(flat.shard); });
  for_each_whole_parameter([&](Tensor& tensor, const Place& place) {
    const Tensor old = data_of(tensor);
    tensor = data_of(part(weights_, place).view(old.sizes()).copy_(old)).requires_grad_();
    formats::release_pages(old);
  });
  gradients_ = at::zeros(weights_.sizes(), weights_.options());
  for_each_shard([&](auto& flat, const Bucket& shard) { flat.gradient = part(gradients_, shard); });
  for_each_whole_parameter([&](Tensor& tensor, const Place& place) {
    tensor.mutable_grad() = part(gradients_, place).view(tensor.sizes());
  });
}

int64_t FlatParameters::size() const {
  int64_t values = 0;
  for (const model::Parameter& parameter : parameters_) values += parameter.tensor->numel();
  return values;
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
  for (const std::vector<Bucket>* list : {&shards_, &buckets_}) {
    for (const Bucket& bucket : *list) {
      if (bucket.has_partial_gradient) groups_.tensor.all_reduce(gradients_.slice(0, bucket.begin, bucket.end));
    }
  }
}

// Values that several ranks hold are counted by the first of them alone. `measure` also takes a bucket's padding.
template <class Measure>
Tensor FlatParameters::total(const Tensor& flat, const Measure& measure) const {
  const Tensor sum = at::zeros({1}, flat.options().dtype(at::kDouble));
  const auto add = [&](const Bucket& bucket) {
    if (bucket.is_tensor_parallel || groups_.tensor.rank() == 0)
      sum.add_(measure(flat.slice(0, bucket.begin, bucket.end), bucket.padding));
  };
  std::ranges::for_each(shards_, add);
  if (sharded_) groups_.data.all_reduce(sum);
  std::ranges::for_each(buckets_, add);
  groups_.tensor.all_reduce(sum);
  return sum;
}

Tensor FlatParameters::norm(const Tensor& flat) const {
  return total(flat, [&](const Tensor& values, int64_t) { return backend_.sum_of_squares(values); }).sqrt();
}

Tensor FlatParameters::zeros(const Tensor& flat) const {
  return total(flat,
               [](const Tensor& values, int64_t padding) { return values.numel() - padding - values.count_nonzero(); });
}

// Returns the values of parameter `index` that `flat` holds, and the same values within `parameter`, which has the
// shape of this tensor-parallel rank's shard. They are all of it unless the parameter is fully sharded, or `flat` is
// one data-parallel rank's part of a buffer.
std::pair<Tensor, Tensor> FlatParameters::common_values(const Tensor& flat, size_t index,
                                                        const Tensor& parameter) const {
  const Place& place = places_[index];
  const int64_t first = flat.numel() < weights_.numel() ? flat.numel() * groups_.data.rank() : 0;
  const int64_t begin = std::max(place.begin, first);
  const int64_t end = std::max(begin, std::min(place.end, first + flat.numel()));
  const int64_t to_parameter = place.first - place.begin;
  return {flat.slice(0, begin - first, end - first),
          parameter.view(-1).slice(0, begin + to_parameter, end + to_parameter)};
}

std::vector<formats::PlannedTensor> FlatParameters::by_name(const Tensor& flat, const std::string& prefix) const {
  std::vector<formats::PlannedTensor> tensors;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const model::Parameter& parameter = parameters_[i];
    const auto compute = [this, flat, i, &parameter] {
      const auto shape = parameter.tensor->sizes();
      if (const Place& place = places_[i]; flat.numel() == weights_.numel() && !place.is_fully_sharded)
        return parameter.split.gather(flat.slice(0, place.begin, place.end).view(shape), groups_.tensor);
      const int64_t bytes = parameter.tensor->numel() * flat.element_size();
      const Tensor part = backend_.scratch(bytes).view(at::kFloat).view(shape).zero_();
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
