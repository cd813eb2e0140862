// A whole model for llama.cpp.
#include "base/log.h"
#include "base/progress.h"
#include "export/gguf.h"
#include "export/gguf/slots.h"
#include "export/gguf/vocabulary.h"
#include "model/merging.h"
#include "model/rope_turns.h"

namespace graft::exporting {
namespace {

using Kind = gguf::Slot::Kind;

struct Output {
  formats::GgufTensor tensor;
  std::vector<std::function<Tensor()>> parts;  // One, or one for each expert.
};

// ggml takes vectors only in f32. The router and the positions are small, and llama.cpp keeps them so too.
GgufType type_of(const gguf::Slot& slot, const std::vector<int64_t>& shape, GgufType wanted) {
  const bool exact = shape.size() == 1 || slot.kind == Kind::kRouter || slot.kind == Kind::kPositions;
  return exact ? GgufType::kF32 : wanted;
}

std::vector<Output> weights_of(const model::MergedModel& merged, const gguf::Architecture& architecture,
                               GgufType type) {
  const auto slots = gguf::slots_of(merged.config, architecture);
  std::vector<Output> outputs;
  std::map<std::string, size_t> places;
  for (const model::MergedTensor& tensor : merged.tensors) {
    const size_t dot = tensor.name.rfind('.');
    const gguf::Slot& slot = slots.at(tensor.name.substr(0, dot));
    const bool transposed = merged.config.transposed_weights && slot.kind == Kind::kProjection;
    const std::string name = slot.name + tensor.name.substr(dot);
    const auto [place, is_new] = places.emplace(name, outputs.size());
    if (is_new) {
      Output& output = outputs.emplace_back(Output{{name, tensor.shape, type_of(slot, tensor.shape, type)}});
      std::vector<int64_t>& shape = output.tensor.shape;
      if (transposed) std::ranges::reverse(shape);
      if (slot.kind == Kind::kExpert) shape.insert(shape.begin(), merged.config.mixture.experts);
      output.parts.resize(slot.kind == Kind::kExpert ? shape[0] : 1);
    }
    outputs[place->second].parts[slot.expert] = [=] {
      return slot.arrange(transposed ? tensor.compute().t() : tensor.compute());
    };
  }
  return outputs;
}

Output divisors_of(const model::Rope& rope, const gguf::RopeTable& table) {
  const auto compute = [=] {
    return model::rope_frequencies({.base = rope.base, .size = rope.size}) /
           model::rope_frequencies(rope, table.for_long_rows);
  };
  return {{table.name, {rope.size / 2}, GgufType::kF32}, {compute}};
}

// llama.cpp's number for "mostly of this type".
uint32_t file_type_of(GgufType type) {
  if (type == GgufType::kQ8) return 7;
  return type == GgufType::kBF16 ? 32 : static_cast<uint32_t>(type);
}

}  // namespace

void check_gguf_model(const Source& source) {
  const model::Config config = model::merge(source.decoder, source.base_folder).config;
  gguf::describe(config, source.base_folder);
  gguf::read_vocabulary(source.text_folder, config.vocabulary, source.stops);
}

void write_gguf_model(const Source& source, GgufType type, const fs::path& file) {
  const at::NoGradGuard no_gradients;
  const model::MergedModel merged = model::merge(source.decoder, source.base_folder);
  const gguf::Architecture architecture = gguf::describe(merged.config, source.base_folder);
  gguf::Vocabulary vocabulary = gguf::read_vocabulary(source.text_folder, merged.config.vocabulary, source.stops);
  for (const std::string& warning : architecture.warnings) log::warn("{}", warning);
  for (const std::string& warning : vocabulary.warnings) log::warn("{}", warning);

  formats::GgufMetadata metadata = architecture.metadata;
  metadata.merge(vocabulary.metadata);
  metadata["general.type"] = "model";
  metadata["general.file_type"] = file_type_of(type);
  metadata["general.quantization_version"] = uint32_t{2};

  std::vector<Output> outputs = weights_of(merged, architecture, type);
  for (const auto& table : architecture.rope_tables) outputs.push_back(divisors_of(*merged.config.rope, table));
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

}  // namespace graft::exporting
