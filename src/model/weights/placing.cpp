#include "model/weights/placing.h"

#include <set>

#include "base/arena.h"
#include "base/log.h"
#include "formats/weights_file.h"
#include "model/adapters/dora.h"
#include "model/sharded/fully_sharded.h"
#include "model/weights/quantization.h"
#include "model/weights/sharding.h"

namespace graft::model {
namespace {

bool is_replaced(const Projection& projection, const Adapter& adapter) {
  return adapter.replacement(projection.name, ".weight") != nullptr;
}

// Returns how many packed weights the shards' edges have cut through, so that they had to be expanded.
int64_t quantize_and_shard(const Unit& unit, const std::set<const Projection*>& to_quantize, const Adapter& adapter,
                           const ops::Backend& backend, const parallel::Group& group) {
  int64_t expanded = 0;
  // Each weight is quantised whole, so that its values don't depend on the layout.
  for (Projection* projection : unit.projections) {
    if (to_quantize.contains(projection)) quantize(*projection, backend);
    projection->bias = projection->partition.of_vector().shard_of(projection->bias, group);
    if (is_replaced(*projection, adapter)) continue;
    const bool was_packed = projection->weight.is_packed();
    shard_weight(*projection, group);
    expanded += was_packed && !projection->weight.is_packed() ? 1 : 0;
  }
  for (BareParameter* bare : unit.of_mixer.bare) bare->value = bare->partition.of_vector().shard_of(bare->value, group);
  for (NormLayer* layer : unit.of_mixer.norms)
    layer->norm.gain = layer->partition.of_vector().shard_of(layer->norm.gain, group);
  return expanded;
}

bool is_host_fp32(const ops::Backend& backend) {
  return backend.device().is_cpu() && backend.activations().dtype() == at::kFloat;
}

// Beside 16-bit activations, a frozen dense matrix takes their type too.
void move_to_device(Tensor& tensor, const ops::Backend& backend, bool is_frozen_matrix = false) {
  if (!tensor.defined()) return;
  const auto type = backend.activations().dtype().toScalarType();
  const bool narrows = is_frozen_matrix && type != at::kFloat && tensor.is_floating_point();
  const Tensor old = std::exchange(tensor, tensor.to(backend.device(), narrows ? type : tensor.scalar_type()));
  formats::release_pages(old);
}

// A GPU has no kernels for ggml's types, so there those weights are held in the activations' type.
void expand_ggml_weights(const Unit& unit, const ops::Backend& backend) {
  const auto expanded = [&](const ops::Weight& weight) {
    Tensor dense = weight.dense().to(backend.activations());
    formats::release_pages(weight.values);
    return dense;
  };
  for (Projection* each : unit.projections) {
    if (each->weight.is_ggml()) each->weight = ops::Weight::of(expanded(each->weight), each->weight.transposed);
  }
  for (BareParameter* bare : unit.of_mixer.bare) {
    if (bare->encoding) bare->value = expanded(bare->as_table());
    bare->encoding.reset();
  }
}

// Moves frozen dense matrices to one allocation. A GPU then multiplies by neighbours, such as Q, K and V or all the
// experts, as one matrix.
void store_end_to_end(const Unit& unit, const Adapter& adapter, const ops::Backend& backend) {
  constexpr int64_t kAlignedValues = 8;
  std::vector<Tensor*> matrices;
  std::vector<int64_t> sizes;
  for (Projection* each : unit.projections) {
    Tensor& values = each->weight.values;
    if (!values.defined() || each->weight.is_packed() || is_replaced(*each, adapter)) continue;
    if (values.numel() % kAlignedValues != 0) continue;
    matrices.push_back(&values);
    sizes.push_back(values.numel());
  }
  if (matrices.size() < 2) return;
  const auto places = at::empty({c10::sum_integers(sizes)}, backend.activations()).split_with_sizes(sizes);
  for (size_t i = 0; i < matrices.size(); ++i) {
    const Tensor placed = data_of(places[i].view(matrices[i]->sizes()).copy_(*matrices[i]));
    formats::release_pages(std::exchange(*matrices[i], placed));
  }
}

void place_matrices(const Unit& unit, const Adapter& adapter, const ops::Backend& backend, bool all_train) {
  if (is_host_fp32(backend)) return;
  if (!backend.device().is_cpu()) expand_ggml_weights(unit, backend);
  if (!all_train && backend.activations().dtype() != at::kFloat) store_end_to_end(unit, adapter, backend);
  for (Projection* each : unit.projections) {
    if (is_replaced(*each, adapter)) continue;
    move_to_device(each->weight.values, backend, !all_train);
    move_to_device(each->weight.scales, backend);
  }
  for (BareParameter* bare : unit.of_mixer.bare)
    move_to_device(bare->value, backend, !all_train && bare->value.dim() == 2);
}

void place_vectors(Decoder& decoder, const ops::Backend& backend) {
  for (const Parameter& parameter : decoder.parameters()) {
    if (!parameter.decays && !is_host_fp32(backend)) move_to_device(*parameter.tensor, backend);
  }
}

// Keeps only this data-parallel rank's part of a unit's matrices. A frozen table that stays in its file takes no
// memory.
void shard_fully(Decoder& decoder, size_t index, const Adapter& adapter, bool all_train) {
  FullySharded& sharded = *decoder.fully_sharded;
  const Unit unit(decoder, index);
  std::vector<Parameter> matrices, tables;
  std::vector<Tensor*> scales;
  for (Projection* each : unit.projections) {
    ops::Weight& weight = each->weight;
    if (!weight.values.defined() || is_replaced(*each, adapter)) continue;
    (unit.has_tables() ? tables : matrices)
        .push_back({.tensor = &weight.values, .split = each->partition.of_weight(weight.transposed)});
    if (weight.scales.defined()) scales.push_back(&weight.scales);
  }
  for (BareParameter* bare : unit.of_mixer.bare) {
    if (bare->is_mapped && (all_train || !formats::is_view(bare->value)))
      tables.push_back({.tensor = &bare->value, .split = bare->partition.of_vector()});
  }
  if (all_train) {
    // A product rounds its weight to the activations' type anyway, so gathering it in that type saves traffic.
    sharded.add_trained(index, matrices, sharded.backend().activations().dtype().toScalarType());
    sharded.add_trained(index, tables);
    return;
  }
  std::vector<Tensor*> frozen;
  for (const auto& list : {matrices, tables})
    std::ranges::transform(list, std::back_inserter(frozen), &Parameter::tensor);
  frozen.insert(frozen.end(), scales.begin(), scales.end());
  sharded.add_frozen(index, frozen);
}

void place(Adapter& adapter, const ops::Backend& backend) {
  if (is_host_fp32(backend)) return;
  for (auto& [name, own] : adapter.low_ranks) {
    for (Tensor* tensor : {&own.a, &own.b, &own.magnitude, &own.row_lengths, &own.base_squares, &own.bias})
      move_to_device(*tensor, backend);
  }
  for (auto& [name, own] : adapter.replacements)
    move_to_device(own.value, backend, own.role != Replacement::Role::kTrained && own.value.dim() == 2);
  for (TokenRows* rows : {&adapter.embedding_rows, &adapter.head_rows}) {
    move_to_device(rows->ids, backend);
    move_to_device(rows->values, backend);
  }
}

// A product with few rows reads each output's weights in one stretch.
void store_by_output(const Unit& unit) {
  for (Linear* linear : unit.of_mixer.linears) {
    for (Projection& part : linear->parts) {
      if (!part.weight.transposed) continue;
      const Tensor old = part.weight.values;
      part.weight = ops::Weight::of(old.t().contiguous());
      formats::release_pages(old);
    }
  }
}

// See Linear::is_absorbed.
void expand_absorbed_weights(const Unit& unit, const FullySharded* sharded) {
  for (Linear* linear : unit.of_mixer.linears) {
    if (!linear->is_absorbed) continue;
    ops::Weight& weight = linear->parts[0].weight;
    formats::release_pages(std::exchange(weight, ops::Weight::of(gathered(sharded, weight).expanded())).values);
  }
}

// Takes one unit at a time all the way to its final form, so that the rest of the model is never held in a larger one.
void load_matrices(Decoder& decoder, const Adapter& adapter, const ops::Backend& backend, const parallel::Group& group,
                   const WeightUse& use) {
  const auto listed = use.quantized ? quantizable(decoder, adapter) : std::vector<const Projection*>();
  const std::set<const Projection*> to_quantize(listed.begin(), listed.end());
  std::vector<Tensor> views_of_files;
  int64_t expanded = 0;
  for (size_t index = 0; index <= head_unit(decoder); ++index) {
    const Unit unit(decoder, index);
    for (const Projection* each : unit.projections) {
      if (formats::is_view(each->weight.values)) views_of_files.push_back(each->weight.values);
    }
    expanded += quantize_and_shard(unit, to_quantize, adapter, backend, group);
    if (use.decodes) {
      store_by_output(unit);
      expand_absorbed_weights(unit, nullptr);
    }
    place_matrices(unit, adapter, backend, use.all_train);
    if (decoder.fully_sharded) shard_fully(decoder, index, adapter, use.all_train);
  }
  // Reading a tensor also maps some pages of its neighbours.
  for (const Tensor& view : views_of_files) formats::release_pages(view);
  if (expanded > 0) {
    log::warn(
        "this layout cuts through the {} blocks of {} weights. They keep their quantised values, but are held in fp32, "
        "beyond the memory plan",
        decoder.config.is_quantized() && !use.quantized ? decoder.config.quantization.name : "NF4", expanded);
  }
}

// A step with few rows goes as fast as the weights stream from memory, and a mapped file's small pages slow that down.
void copy_to_huge_pages(Decoder& decoder, bool interleaves) {
  std::vector<Projection*> streamed = decoder.projections();
  Vocabulary& vocabulary = decoder.vocabulary;
  Projection& head = decoder.config.tied_head ? vocabulary.embedding : vocabulary.head;
  std::set<const Projection*> to_interleave;
  const auto consider = [&](const Projection& each) {
    if (interleaves && each.weight.can_interleave()) to_interleave.insert(&each);
  };
  consider(head);
  for (const Stage& stage : decoder.stages) {
    for (const Linear* linear : stage.mixer.linears()) {
      if (!linear->stack) std::ranges::for_each(linear->parts, consider);
    }
  }
  // Otherwise read_into_memory puts the whole table in huge pages.
  if (vocabulary.is_sharded(no_adapter()) || to_interleave.contains(&head)) streamed.push_back(&head);
  const auto arena = std::make_shared<Arena>();
  for (Projection* projection : streamed) {
    const Tensor old = projection->weight.values;
    const Tensor room = at::from_blob(arena->allocate(old.nbytes()), old.sizes(), [arena](void*) {}, old.options());
    if (to_interleave.contains(projection)) {
      projection->weight = projection->weight.interleaved(room);
    } else {
      projection->weight.values = room.copy_(old);
    }
    formats::release_pages(old);
  }
}

// A packed weight stays packed, since it was chosen to save memory. Decoding needs an absorbed weight's own values.
bool is_preparable(const Linear& linear, const Projection& part, const Adapter& adapter) {
  return !is_replaced(part, adapter) && !part.weight.is_packed() && !linear.is_absorbed;
}

bool has_preparable_head(const Vocabulary& vocabulary, const Adapter& adapter) {
  return !vocabulary.replaces_head_weight(adapter) && !vocabulary.head_under(adapter).weight.is_packed();
}

void prepare_frozen_weights(Decoder& decoder, const Adapter& adapter, const ops::Backend& backend) {
  for (Stage& stage : decoder.stages) {
    for (Linear* linear : stage.mixer->modules().linears) {
      for (Projection& part : linear->parts) {
        if (!is_preparable(*linear, part, adapter)) continue;
        const Tensor stored = part.weight.values;
        part.weight = backend.prepare(part.weight, /*replaces_values=*/true);
        formats::release_pages(stored);
      }
    }
  }
  Vocabulary& vocabulary = decoder.vocabulary;
  if (!has_preparable_head(vocabulary, adapter)) return;
  const ops::Weight head = vocabulary.head_under(adapter).weight;
  vocabulary.head.weight.prepared = backend.prepare(head, /*replaces_values=*/false).prepared;
  formats::release_pages(head.values);
}

}  // namespace

std::vector<PreparableWeight> preparable_weights(const Decoder& decoder, const Adapter& adapter) {
  std::vector<PreparableWeight> all;
  for (const Stage& stage : decoder.stages) {
    for (const Linear* linear : stage.mixer.linears()) {
      for (const Projection& part : linear->parts) {
        if (is_preparable(*linear, part, adapter)) all.push_back({part.weight, true});
      }
    }
  }
  const Vocabulary& vocabulary = decoder.vocabulary;
  if (has_preparable_head(vocabulary, adapter)) all.push_back({vocabulary.head_under(adapter).weight, false});
  return all;
}

void make_ready(Decoder& decoder, Adapter& adapter, const ops::Backend& backend, const parallel::Group& group,
                const WeightUse& use) {
  assign_ranks(decoder, adapter, group);
  if (use.shards_over != nullptr) decoder.fully_sharded = std::make_shared<FullySharded>(backend, *use.shards_over);
  load_matrices(decoder, adapter, backend, group, use);
  place_vectors(decoder, backend);
  shard(adapter, decoder, group);
  place(adapter, backend);
  if (decoder.fully_sharded) shard_frozen_matrices(decoder, adapter);
  if (use.streamed && backend.device().is_cpu()) copy_to_huge_pages(decoder, use.interleaved);
  refresh_dora(adapter, decoder, backend, group);  // It reads the stored values, which preparing lets go.
  if (use.prepared) prepare_frozen_weights(decoder, adapter, backend);
  if (use.read_once) return;
  std::vector<Tensor> frozen;
  if (use.all_train) {  // A whole model is saved with what it carries.
    for (const auto& [name, tensor] : decoder.carried) frozen.push_back(tensor);
  } else {
    for (const ConstParameter& parameter : decoder.parameters(adapter)) {
      if (!adapter.trains(parameter.name) && !parameter.is_mapped) frozen.push_back(*parameter.tensor);
    }
    for (const Projection* projection : decoder.projections()) frozen.push_back(projection->weight.scales);
  }
  formats::read_into_memory(frozen);
}

void make_ready_to_decode(Decoder& decoder) {
  for (size_t stage = 0; stage < decoder.stages.size(); ++stage)
    expand_absorbed_weights(Unit(decoder, unit_of_stage(stage)), decoder.fully_sharded.get());
}

void make_ready_beside(Adapter& adapter, const Decoder& base, const Decoder& whole, const ops::Backend& backend,
                       const parallel::Group& group) {
  const Vocabulary& tables = whole.vocabulary;
  const bool changes_tables =
      tables.changes_embedding(adapter) || tables.changes_head(adapter) || adapter.head_rows.defined();
  if (changes_tables && base.vocabulary.is_sharded(no_adapter())) {
    adapter.has_whole_tables = true;
    for (const Projection* table : {&tables.embedding, &tables.head}) {
      if (!table->weight.values.defined()) continue;
      const Replacement copy{table->weight.dense(), Replacement::Role::kBaseCopy, table->weight.transposed};
      adapter.replacements.try_emplace(table->name + ".weight", copy);
    }
  }
  shard(adapter, base, group);
  place(adapter, backend);
  refresh_dora(adapter, base, backend, group);
}

}  // namespace graft::model
