#include "model/sharded/fully_sharded.h"

#include <set>

#include "formats/weights_file.h"

namespace graft::model {
namespace {

// Each matrix and each rank's piece start at a multiple of this many elements, which aligns them for any kernel.
constexpr int64_t kAlignment = 64;

// A frozen matrix is measured in bytes, and a trained one in values.
int64_t elements_for_each_value(const Tensor& matrix, at::ScalarType kept_type) {
  return kept_type == at::kByte ? matrix.element_size() : 1;
}

Tensor without_memory(int64_t size, const at::TensorOptions& options) {
  Tensor tensor = at::empty({size}, options);
  tensor.storage().set_data_ptr_noswap(at::DataPtr(nullptr, tensor.device()));
  return tensor;
}

// The matrices that an adapter has for a unit's modules.
std::set<const Tensor*> adapter_matrices(const Unit& unit, const Adapter& adapter) {
  std::set<const Tensor*> matrices;
  const auto add_factors = [&](const std::string& module) {
    if (const LowRank* low_rank = adapter.low_rank(module)) matrices.insert({&low_rank->a, &low_rank->b});
  };
  for (const Projection* projection : unit.projections) {
    add_factors(projection->name);
    if (const Replacement* own = adapter.replacement(projection->name, ".weight")) matrices.insert(&own->value);
  }
  for (const Linear* linear : unit.of_mixer.linears) {
    if (linear->stack) add_factors(linear->stack->name);
  }
  return matrices;
}

}  // namespace

Unit::Unit(Decoder& decoder, size_t index) {
  if (index == kEmbeddingUnit) {
    projections = {&decoder.vocabulary.embedding};
    if (decoder.positions) projections.push_back(&*decoder.positions);
  } else if (index == head_unit(decoder)) {
    projections = {&decoder.vocabulary.head};
  } else {
    of_mixer = decoder.stages[index - unit_of_stage(0)].mixer->modules();
    for (Linear* linear : of_mixer.linears) {
      for (Projection& part : linear->parts) projections.push_back(&part);
    }
  }
}

Tensor FullySharded::OwnPart::of_matrix(const Tensor& matrix) const {
  const Tensor values = data_of(matrix).reshape(-1);
  return (flat->shard.dtype() == at::kByte ? values.view(at::kByte) : values).narrow(0, first_in_matrix, count);
}

FullySharded::Flat& FullySharded::add(size_t unit, const std::vector<Tensor*>& matrices, at::ScalarType kept_type,
                                      at::ScalarType gathered_type) {
  const auto size_of = [&](const Tensor& matrix) {
    return matrix.numel() * elements_for_each_value(matrix, kept_type);
  };
  int64_t size = 0;
  for (const Tensor* matrix : matrices) size += kernels::round_up(size_of(*matrix), kAlignment);
  size = kernels::round_up(size, kAlignment * data_.size());
  const at::TensorOptions on_device = backend_.activations();
  Flat& flat = flats_.emplace_back(Flat{unit, without_memory(size, on_device.dtype(gathered_type)),
                                        at::zeros({size / data_.size()}, on_device.dtype(kept_type))});
  by_storage_[flat.whole.storage().unsafeGetStorageImpl()] = &flat;

  int64_t offset = 0;
  for (Tensor* matrix : matrices) {
    const Tensor place = flat.whole.narrow(0, offset, size_of(*matrix));
    const Tensor typed = kept_type == at::kByte ? place.view(matrix->scalar_type()) : place;
    const Tensor original = std::exchange(*matrix, data_of(typed.view(matrix->sizes())));
    const OwnPart own = own_part(*matrix).value();
    own.of_shard().copy_(own.of_matrix(original));
    formats::release_pages(original);
    offset += kernels::round_up(place.numel(), kAlignment);
  }
  return flat;
}

void FullySharded::add_frozen(size_t unit, const std::vector<Tensor*>& matrices) {
  if (!matrices.empty()) add(unit, matrices, at::kByte, at::kByte);
}

// Matrices that tensor parallelism treats differently get flat buffers of their own.
void FullySharded::add_trained(size_t unit, const std::vector<Parameter>& matrices, at::ScalarType gathered_type) {
  std::map<std::pair<bool, bool>, std::vector<Tensor*>> by_treatment;
  for (const Parameter& each : matrices)
    by_treatment[{each.split.axis >= 0, each.split.partial_gradient}].push_back(each.tensor);
  for (const auto& [treatment, tensors] : by_treatment) {
    Flat& flat = add(unit, tensors, at::kFloat, gathered_type);
    std::tie(flat.is_tensor_parallel, flat.has_partial_gradient) = treatment;
    flat.whole_gradient = without_memory(flat.whole.numel(), flat.shard.options());
    for (Tensor* matrix : tensors) {
      const Tensor gradient = flat.whole_gradient.narrow(0, matrix->storage_offset(), matrix->numel());
      matrix->requires_grad_().mutable_grad() = gradient.view(matrix->sizes());
    }
  }
}

std::optional<FullySharded::OwnPart> FullySharded::own_part(const Tensor& matrix) const {
  const auto found = matrix.defined() ? by_storage_.find(matrix.storage().unsafeGetStorageImpl()) : by_storage_.end();
  if (found == by_storage_.end()) return std::nullopt;
  const Flat& flat = *found->second;
  const int64_t factor = elements_for_each_value(matrix, flat.shard.scalar_type());
  const int64_t begin = matrix.storage_offset() * factor, end = begin + matrix.numel() * factor;
  const int64_t shard_begin = flat.shard.numel() * data_.rank();
  const int64_t first = std::max(begin, shard_begin), last = std::min(end, shard_begin + flat.shard.numel());
  return first < last ? OwnPart{&flat, first - shard_begin, first - begin, last - first} : OwnPart{&flat};
}

void shard_frozen_matrices(Decoder& decoder, Adapter& adapter) {
  for (size_t index = 0; index <= head_unit(decoder); ++index) {
    std::vector<Tensor*> matrices;
    for (const Projection* projection : Unit(decoder, index).projections) {
      const auto own = adapter.replacements.find(projection->name + ".weight");
      if (own != adapter.replacements.end() && !adapter.trains(own->first)) matrices.push_back(&own->second.value);
    }
    decoder.fully_sharded->add_frozen(index, matrices);
  }
}

void shard_trained_matrices(const Decoder& decoder, Adapter& adapter, const std::vector<Parameter>& parameters) {
  if (!decoder.fully_sharded) return;
  Decoder modules = decoder;  // It shares the tensors.
  for (size_t index = 0; index <= head_unit(decoder); ++index) {
    const std::set<const Tensor*> of_unit = adapter_matrices(Unit(modules, index), adapter);
    std::vector<Parameter> matrices;
    std::ranges::copy_if(parameters, std::back_inserter(matrices),
                         [&](const Parameter& each) { return of_unit.contains(each.tensor); });
    decoder.fully_sharded->add_trained(index, matrices);
  }
}

// Each rank all-reduces its part with zeros around it, so no more than this one tensor is ever whole.
Tensor gathered(const FullySharded* sharded, const Tensor& tensor) {
  const auto own = sharded != nullptr ? sharded->own_part(tensor) : std::nullopt;
  if (!own) return tensor;
  const bool trains = own->flat->trains();
  Tensor whole = at::zeros(tensor.sizes(), trains ? own->flat->shard.options() : tensor.options());
  own->of_matrix(whole).copy_(own->of_shard());
  sharded->group().all_reduce(trains ? whole : whole.view(-1).view(at::kByte));
  return whole;
}

ops::Weight gathered(const FullySharded* sharded, ops::Weight weight) {
  for (Tensor* tensor : {&weight.values, &weight.scales}) *tensor = gathered(sharded, *tensor);
  return weight;
}

Adapter gathered(const FullySharded* sharded, Adapter adapter) {
  if (sharded == nullptr) return adapter;
  std::map<std::string, Tensor*> in_order;
  for (auto& [name, own] : adapter.low_ranks) in_order.insert({{name + ".a", &own.a}, {name + ".b", &own.b}});
  for (auto& [name, own] : adapter.replacements) in_order[name] = &own.value;
  for (const auto& [name, tensor] : in_order) *tensor = gathered(sharded, *tensor);
  return adapter;
}

void assign(const FullySharded* sharded, const Tensor& tensor, const Tensor& values) {
  if (const auto own = sharded != nullptr ? sharded->own_part(tensor) : std::nullopt) {
    own->of_shard().copy_(own->of_matrix(values));
  } else {
    data_of(tensor).copy_(values);
  }
}

}  // namespace graft::model
