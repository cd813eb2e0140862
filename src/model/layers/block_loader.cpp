#include "model/layers/block_loader.h"

namespace graft::model {

NormLayer load_norm(TensorSource& source, const std::string& name, int64_t size, const NormStyle& style) {
  const Tensor gain = source.take_small(name + ".weight", {size}, style.counts_from_one ? 0 : 1);
  const Tensor bias = style.kind == kernels::NormKind::kLayer ? source.take_small(name + ".bias", {size}, 0) : Tensor();
  return {name, {style.kind, gain, bias, style.epsilon}, style.counts_from_one};
}

BlockLoader::BlockLoader(const Config& config, int64_t index, TensorSource& source, std::vector<Stage>& stages)
    : config_(config),
      index_(index),
      prefix_(fmt::format("{}.{}.", config.names.blocks, index)),
      transposed_(config.transposed_weights),
      source_(source),
      stages_(stages) {}

BlockLoader BlockLoader::outside_blocks() const {
  BlockLoader outside = *this;
  outside.prefix_ = config_.names.body;
  return outside;
}

BlockLoader BlockLoader::with_transposed_weights() const {
  BlockLoader other = *this;
  other.transposed_ = true;
  return other;
}

BareParameter BlockLoader::bare(const std::string& tensor, const std::vector<int64_t>& sections,
                                std::vector<int64_t> inner) {
  inner.insert(inner.begin(), c10::sum_integers(sections));
  return {path_of(tensor), source_.take_small(path_of(tensor), inner, 0), {Partition::Kind::kColumn, sections}};
}

BareParameter BlockLoader::replicated_bare(const std::string& tensor, int64_t size) {
  return {path_of(tensor), source_.take_small(path_of(tensor), {size}, 0), {Partition::Kind::kReplicated}};
}

BareParameter BlockLoader::table(const std::string& module, int64_t rows, int64_t width) {
  const ops::Weight stored = source_.take_weight(path_of(module), rows, width, /*transposed=*/false);
  return {.name = path_of(module) + ".weight",
          .value = stored.is_ggml() ? stored.values : stored.dense(),
          .partition = {Partition::Kind::kReplicated},
          .is_mapped = true,
          .encoding = stored.is_ggml() ? stored.encoding : nullptr};
}

Constant BlockLoader::constant(const std::string& tensor, int64_t size, float initial) {
  return {path_of(tensor), source_.take_small(path_of(tensor), {size}, initial)};
}

NormLayer BlockLoader::whole_norm(const std::string& module, const NormStyle& style) {
  return load_norm(source_, path_of(module), config_.hidden, style);
}

NormLayer BlockLoader::replicated_norm(const std::string& module, int64_t size, const NormStyle& style) {
  NormLayer layer = load_norm(source_, path_of(module), size, style);
  layer.partition = {Partition::Kind::kReplicated};
  return layer;
}

NormLayer BlockLoader::sharded_norm(const std::string& module, int64_t size, const NormStyle& style) {
  NormLayer layer = load_norm(source_, path_of(module), size, style);
  layer.partition = {Partition::Kind::kColumn, {size}};
  return layer;
}

Linear BlockLoader::linear_of(std::vector<Projection> parts) const {
  return {.parts = std::move(parts), .is_saved_transposed = transposed_};
}

Projection BlockLoader::projection(const std::string& module, int64_t in, int64_t out, bool biased,
                                   Partition partition) {
  const std::string name = path_of(module);
  return {name, source_.take_weight(name, out, in, transposed_),
          biased ? source_.take_small(name + ".bias", {out}, 0) : Tensor(), std::move(partition)};
}

Linear BlockLoader::column_parallel(const std::vector<std::string>& modules, int64_t in,
                                    const std::vector<int64_t>& widths, bool biased) {
  Linear linear = linear_of({});
  for (size_t i = 0; i < modules.size(); ++i) {
    const std::vector<int64_t> sections = modules.size() == 1 ? widths : std::vector{widths.at(i)};
    linear.parts.push_back(
        projection(modules[i], in, c10::sum_integers(sections), biased, {Partition::Kind::kColumn, sections}));
  }
  return linear;
}

Linear BlockLoader::row_parallel(const std::string& module, int64_t in, bool biased) {
  return linear_of({projection(module, in, config_.hidden, biased, {Partition::Kind::kRow, {in}})});
}

Linear BlockLoader::replicated(const std::string& module, int64_t in, int64_t out, bool biased) {
  return linear_of({projection(module, in, out, biased, {Partition::Kind::kReplicated})});
}

void BlockLoader::add_stage(const std::string& norm, AnyMixer mixer, const std::string& output_norm) {
  const auto load = [&](const std::string& name, const NormStyle& style) -> std::optional<NormLayer> {
    if (name.empty()) return std::nullopt;
    return whole_norm(name, style);
  };
  std::string name = norm.empty() ? mixer.linears().at(0)->parts[0].name : path_of(norm);
  stages_.push_back({index_, std::move(name), load(norm, config_.norm), std::move(mixer),
                     load(output_norm, config_.output_norm.value_or(config_.norm))});
}

void BlockLoader::scale_result(const std::string& tensor) { stages_.back().scale = constant(tensor, 1, 1); }

}  // namespace graft::model
