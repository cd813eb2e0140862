// A whole model for llama.cpp.
#include "base/log.h"
#include "base/progress.h"
#include "export/gguf.h"
#include "export/gguf/slots.h"
#include "export/gguf/vocabulary.h"
#include "export/narrowing.h"
#include "model/rope_table.h"

namespace graft::exporting {
namespace {

using Kind = gguf::Slot::Kind;

struct Output {
  formats::GgufTensor tensor;
  std::vector<std::function<Tensor()>> parts;  // One, or one for each expert.
};

// ggml takes vectors only in f32. The router and the positions are small, and llama.cpp keeps them so too.
GgufType type_of(const gguf::Slot& slot, const std::vector<int64_t>& shape, GgufType wanted) {
  const bool exact =
      shape.size() == 1 || slot.kind == Kind::kRouter || slot.kind == Kind::kPositions || slot.kind == Kind::kBare;
  return exact ? GgufType::kF32 : wanted;
}

// The merged model, with each tensor that is to be stored in 16 bits already rounded, so that the writer's own rounding
// to nearest changes nothing. Q8_0 needs no such care: the base doesn't lie on its grid, so rounding doesn't pull the
// weights back towards the base's.
model::MergedModel merge_and_round(const Source& source, GgufType type) {
  model::MergedModel merged = model::merge(source.decoder, source.adapter);
  if (source.rounding == model::Rounding::kNearest || (type != GgufType::kBF16 && type != GgufType::kF16))
    return merged;
  const auto slots = gguf::slots_of(merged.config, gguf::describe(merged.config));
  for (model::MergedTensor& tensor : merged.tensors) {
    if (type_of(gguf::slots_for(slots, tensor.name)[0], tensor.shape, type) != type) continue;
    tensor.compute = [type, name = tensor.name, compute = std::move(tensor.compute)] {
      const Tensor exact = compute();
      return narrowed(exact, type == GgufType::kF16 ? at::kHalf : at::kBFloat16, name).type_as(exact);
    };
  }
  return merged;
}

std::vector<Output> weights_of(const model::MergedModel& merged, const gguf::Architecture& architecture,
                               GgufType type) {
  const auto slots = gguf::slots_of(merged.config, architecture);
  std::vector<Output> outputs;
  std::map<std::string, size_t> places;
  for (const model::MergedTensor& tensor : merged.tensors) {
    for (const gguf::Slot& slot : gguf::slots_for(slots, tensor.name)) {
      const auto [place, is_new] = places.emplace(slot.name, outputs.size());
      if (is_new) {
        std::vector<int64_t> shape = slot.shape_in_file(tensor.shape);
        if (slot.kind == Kind::kExpert) shape.insert(shape.begin(), merged.config.mixture.experts);
        outputs.push_back({{slot.name, shape, type_of(slot, tensor.shape, type)}});
        outputs.back().parts.resize(slot.kind == Kind::kExpert ? shape[0] : 1);
      }
      outputs[place->second].parts[slot.expert] = [slot, compute = tensor.compute] { return slot.in_file(compute()); };
    }
  }
  for (const auto& [name, constant] : merged.carried) {
    if (const auto slot = slots.find(name); slot != slots.end())
      outputs.push_back(
          {{slot->second.name, constant.sizes().vec(), GgufType::kF32}, {[values = constant] { return values; }}});
  }
  return outputs;
}

Output divisors_of(const model::Rope& rope, const gguf::RopeTable& table) {
  const auto compute = [=] {
    constexpr double kStandstill = 1e30;  // This stands for infinity, the divisor of a pair that isn't rotated.
    const Tensor unscaled = model::rope_frequencies({.base = rope.base, .size = rope.size});
    return (unscaled / model::rope_frequencies(rope, table.for_long_rows)).clamp_max(kStandstill);
  };
  return {{table.name, {rope.size / 2}, GgufType::kF32}, {compute}};
}

// Returns llama.cpp's general.file_type for a file whose tensors are mostly of this type.
uint32_t file_type_of(GgufType type) {
  if (type == GgufType::kQ8) return 7;
  return type == GgufType::kBF16 ? 32 : static_cast<uint32_t>(type);
}

}  // namespace

void check_gguf_model(const Source& source) {
  const model::Config config = model::merge(source.decoder, source.adapter).config;
  gguf::describe(config);
  gguf::read_vocabulary(source.text_folder, config.vocabulary, source.stops);
}

void write_gguf_model(const Source& source, GgufType type, const fs::path& file) {
  const at::NoGradGuard no_gradients;
  const model::MergedModel merged = merge_and_round(source, type);
  const gguf::Architecture architecture = gguf::describe(merged.config);
  gguf::Vocabulary vocabulary = gguf::read_vocabulary(source.text_folder, merged.config.vocabulary, source.stops);
  for (const std::string& warning : architecture.warnings) log::warn("{}", warning);
  for (const std::string& warning : vocabulary.warnings) log::warn("{}", warning);

  formats::GgufMetadata metadata = architecture.metadata;
  metadata.merge(vocabulary.metadata);
  metadata["general.type"] = "model";
  metadata["general.file_type"] = file_type_of(type);
  metadata["general.quantization_version"] = uint32_t{2};

  std::vector<Output> outputs = weights_of(merged, architecture, type);
  for (const auto& table : architecture.rope_tables)
    outputs.push_back(divisors_of(*merged.config.attention.rope, table));
  std::vector<formats::GgufTensor> tensors;
  std::ranges::transform(outputs, std::back_inserter(tensors), &Output::tensor);

  formats::GgufWriter writer(file, metadata, std::move(tensors));
  Progress progress("writing tensors", std::ssize(outputs));
  for (int64_t done = 0; const Output& output : outputs) {
    for (const auto& part : output.parts) gguf::append(writer, part());
    progress.update(++done);
  }
  writer.commit();
}

model::MergedModel gguf_model_as_stored(const Source& source, GgufType type) {
  model::MergedModel merged = merge_and_round(source, type);
  const auto slots = gguf::slots_of(merged.config, gguf::describe(merged.config));
  for (model::MergedTensor& tensor : merged.tensors) {
    const gguf::Slot slot = gguf::slots_for(slots, tensor.name)[0];
    tensor.compute = [stored = type_of(slot, tensor.shape, type),
                      transposed = slot.transposed && tensor.shape.size() == 2, compute = std::move(tensor.compute)] {
      if (!transposed) return formats::gguf_round_trip(compute(), stored);
      return formats::gguf_round_trip(compute().t(), stored).t().contiguous();
    };
  }
  return merged;
}

}  // namespace graft::exporting
