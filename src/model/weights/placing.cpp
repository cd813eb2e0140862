#include "model/weights/placing.h"

#include <set>

#include "base/arena.h"
#include "base/log.h"
#include "formats/weights_file.h"
#include "model/adapters/dora.h"
#include "model/weights/quantization.h"
#include "model/weights/sharding.h"

namespace graft::model {
namespace {

bool is_replaced(const Projection& projection, const Adapter& adapter) {
  return adapter.replacement(projection.name, ".weight") != nullptr;
}

// Each weight is quantised whole, so that its values don't depend on the layout, and is sharded before the next is
// read.
void quantize_and_shard(Decoder& decoder, const Adapter& adapter, const ops::Backend& backend,
                        const parallel::Group& group, bool quantized) {
  const auto listed = quantized ? quantizable(decoder, adapter) : std::vector<const Projection*>();
  const std::set<const Projection*> to_quantize(listed.begin(), listed.end());
  std::vector<Projection*> all = decoder.projections();
  std::ranges::copy(decoder.tables(), std::back_inserter(all));
  std::vector<Tensor> originals;
  int64_t expanded = 0;
  for (Projection* projection : all) {
    if (to_quantize.contains(projection)) {
      originals.push_back(projection->weight.values);
      quantize(*projection, backend);
    }
    projection->bias = projection->partition.of_vector().shard_of(projection->bias, group);
    if (is_replaced(*projection, adapter)) continue;
    const bool was_packed = projection->weight.is_packed();
    shard_weight(*projection, group);
    expanded += was_packed && !projection->weight.is_packed() ? 1 : 0;
  }
  for (BareParameter* bare : decoder.bare_parameters())
    bare->value = bare->partition.of_vector().shard_of(bare->value, group);
  for (Stage& stage : decoder.stages) {
    for (NormLayer* layer : stage.mixer->modules().norms)
      layer->norm.gain = layer->partition.of_vector().shard_of(layer->norm.gain, group);
  }
  // Reading a tensor also maps some pages of its neighbours.
  for (const Tensor& original : originals) formats::release_pages(original);
  if (expanded > 0) {
    log::warn(
        "this layout cuts through the {} blocks of {} weights. They keep their quantised values, but are held in fp32, "
        "beyond the memory plan",
        decoder.config.is_quantized() && !quantized ? decoder.config.quantization.name : "NF4", expanded);
  }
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

// The base's parameters, without the matrices that the adapter replaces.
std::vector<Parameter> needed_parameters(Decoder& decoder, const Adapter& adapter) {
  std::vector<Parameter> needed = decoder.parameters();
  std::erase_if(needed,
                [&](const Parameter& each) { return each.decays && adapter.replacement(each.name) != nullptr; });
  return needed;
}

// A GPU has no kernels for ggml's types, so there those weights are held in the activations' type.
void expand_ggml_weights(Decoder& decoder, const ops::Backend& backend) {
  const auto expanded = [&](const ops::Weight& weight) {
    Tensor dense = weight.dense().to(backend.activations());
    formats::release_pages(weight.values);
    return dense;
  };
  for (const auto& projections : {decoder.tables(), decoder.projections()}) {
    for (Projection* each : projections) {
      if (each->weight.is_ggml()) each->weight = ops::Weight::of(expanded(each->weight), each->weight.transposed);
    }
  }
  for (BareParameter* bare : decoder.bare_parameters()) {
    if (bare->encoding) bare->value = expanded(bare->as_table());
    bare->encoding.reset();
  }
}

void place(Decoder& decoder, const Adapter& adapter, const ops::Backend& backend, bool all_train) {
  if (is_host_fp32(backend)) return;
  if (!backend.device().is_cpu()) expand_ggml_weights(decoder, backend);
  for (const Parameter& parameter : needed_parameters(decoder, adapter))
    move_to_device(*parameter.tensor, backend, !all_train && parameter.tensor->dim() == 2);
  for (Projection* projection : decoder.projections()) move_to_device(projection->weight.scales, backend);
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
void store_by_output(Decoder& decoder) {
  for (Projection* projection : decoder.projections()) {
    if (!projection->weight.transposed) continue;
    const Tensor old = projection->weight.values;
    projection->weight = ops::Weight::of(old.t().contiguous());
    formats::release_pages(old);
  }
}

// See Linear::is_absorbed.
void expand_absorbed_weights(Decoder& decoder) {
  for (Stage& stage : decoder.stages) {
    for (Linear* linear : stage.mixer->modules().linears) {
      if (!linear->is_absorbed) continue;
      ops::Weight& weight = linear->parts[0].weight;
      formats::release_pages(std::exchange(weight, ops::Weight::of(weight.expanded())).values);
    }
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
  quantize_and_shard(decoder, adapter, backend, group, use.quantized);
  shard(adapter, decoder, group);
  if (use.decodes) {
    store_by_output(decoder);
    expand_absorbed_weights(decoder);
  }
  place(decoder, adapter, backend, use.all_train);
  place(adapter, backend);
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

void make_ready_to_decode(Decoder& decoder) { expand_absorbed_weights(decoder); }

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
