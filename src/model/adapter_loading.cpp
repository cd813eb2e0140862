#include "model/adapter_loading.h"

#include <fmt/ranges.h>

#include "model/sites.h"

namespace graft::model {
namespace {

using formats::ModuleTensors;
using formats::PeftNames;

constexpr int64_t kPiece = 1 << 22;  // A table is looked at this many values at a time, never widened whole.

bool same_values(const Tensor& a, const Tensor& b) {
  if (!a.defined() || !b.defined() || a.sizes() != b.sizes()) return false;
  const bool same = std::ranges::equal(a.flatten().split(kPiece), b.flatten().split(kPiece),
                                       [](auto& x, auto& y) { return x.to(at::kFloat).equal(y.to(at::kFloat)); });
  formats::release_pages(a);
  return same;
}

Tensor own_floats(const Tensor& tensor) { return tensor.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true); }

// Moves an adapter's tensors onto a decoder. Whatever is left at the end is an error.
class AdapterLoader {
 public:
  AdapterLoader(Decoder& decoder, const formats::PeftAdapter& adapter)
      : decoder_(decoder), adapter_(adapter), config_(adapter.config), modules_(formats::modules_of(adapter)) {}

  void load() {
    if (adapter_.tensors.empty()) throw InputError("{}: holds no tensors", adapter_.place);
    replace_tables();
    place_new_rows();
    place_token_rows();
    check_vocabulary();
    replace_parameters();
    attach_low_ranks();
    for (const auto& [module, left] : modules_) {
      for (const Tensor& tensor :
           {left.a, left.b, left.lora_bias, left.magnitude, left.weight, left.bias, left.token_rows}) {
        if (tensor.defined())
          refuse(tensor, "can't be applied: the model and adapter_config.json have no place for it. Is this its base?");
      }
    }
  }

 private:
  [[noreturn]] void refuse(const Tensor& tensor, const std::string& cause) const {
    for (const auto& [name, each] : adapter_.tensors) {
      if (each.is_same(tensor)) throw InputError("{}: tensor {} {}", adapter_.place, name, cause);
    }
    throw InputError("{}: a tensor of the {} beside it {}", adapter_.place, formats::kNewEmbeddingsFile, cause);
  }

  Tensor take(Tensor& slot, at::IntArrayRef shape, const std::string& name = {}) const {
    if (!slot.defined()) throw InputError("{}: tensor {} is missing", adapter_.place, name);
    if (slot.sizes() != shape)
      refuse(slot,
             fmt::format("has the shape {}, but the configuration calls for {}", slot.sizes().vec(), shape.vec()));
    if (!slot.is_floating_point()) refuse(slot, "doesn't hold floating-point numbers");
    for (const Tensor& piece : slot.flatten().split(kPiece)) {
      if (!piece.isfinite().all().item<bool>()) refuse(slot, "holds NaN or infinity");
    }
    const Tensor taken = std::exchange(slot, {});
    return taken.scalar_type() == at::kDouble ? taken.to(at::kFloat) : taken;
  }

  // At least `least` rows of the hidden size; undefined if the slot is.
  Tensor take_rows(Tensor& slot, int64_t least) const {
    if (!slot.defined()) return {};
    return take(slot, {std::max(least, slot.dim() > 0 ? slot.size(0) : 0), decoder_.config.hidden});
  }

  void set_table(Projection& table, const Tensor& values) {
    if (!values.defined() || same_values(values, table.weight.values)) return;
    table.weight = ops::Weight::of(values, table.weight.transposed);
    decoder_.overlaid.insert(table.name + ".weight");
  }

  // PEFT's copy of a saved table breaks the tie, unless ensure_weight_tying is set.
  void replace_tables() {
    Config& config = decoder_.config;
    auto& [embedding, head, embedding_rows, head_rows] = decoder_.vocabulary;
    Tensor input = take_rows(modules_[embedding.name].weight, config.vocabulary);
    Tensor output = take_rows(modules_[head.name].weight, config.vocabulary);
    const bool saved = config_.saves(embedding.name) || config_.saves(head.name);
    const bool alike = same_values(output, input);
    if (saved ? !(alike && config_.ensure_weight_tying) : input.defined() && output.defined() && !alike)
      config.tied_head = false;
    if (config.tied_head) output = input = input.defined() ? input : output;
    set_table(embedding, input);
    set_table(head, output);
  }

  void place_new_rows() {
    auto& [embedding, head, embedding_rows, head_rows] = decoder_.vocabulary;
    Tensor input = adapter_.new_input_rows;
    Tensor output = adapter_.new_output_rows;
    input = take_rows(input, 1);
    output = take_rows(output, 1);
    if (decoder_.config.tied_head && !output.defined()) output = input;
    // LoRA that was trained on the grown table reaches the new rows too, so they must be part of it.
    const int64_t first = embedding.weight.in;
    const auto reaches = [first](const Tensor& factor, int64_t axis) {
      return factor.defined() && factor.dim() == 2 && factor.size(axis) > first;
    };
    const auto append = [&](Projection& table, TokenRows& rows, const Tensor& values, bool whole) {
      if (!values.defined()) return;
      if (whole) {
        set_table(table, at::cat({table.weight.values, values}));
        decoder_.config.tied_head = false;
      } else {
        rows = {at::arange(first, first + values.size(0)), own_floats(values)};
      }
    };
    append(embedding, embedding_rows, input, reaches(modules_[embedding.name].a, 1));
    append(head, head_rows, output, reaches(modules_[head.name].b, 0));
  }

  void place_token_rows() {
    auto& [embedding, head, embedding_rows, head_rows] = decoder_.vocabulary;
    const std::vector<int64_t> input_ids = config_.token_ids_of(embedding.name, true);
    std::vector<int64_t> output_ids = config_.token_ids_of(head.name, false);
    const auto place = [&](const std::string& module, const std::vector<int64_t>& ids, TokenRows& rows) {
      if (ids.empty() || rows.defined()) return;
      if (std::set(ids.begin(), ids.end()).size() < ids.size())
        throw InputError("{}: trainable_token_indices has a token twice", adapter_.place);
      rows = {at::tensor(ids), own_floats(take(modules_[module].token_rows, {std::ssize(ids), decoder_.config.hidden},
                                               PeftNames(module).token_rows))};
    };
    place(embedding.name, input_ids, embedding_rows);
    if (decoder_.config.tied_head && !input_ids.empty() && (output_ids.empty() || output_ids == input_ids)) {
      Tensor& copy = modules_[head.name].token_rows;
      if (same_values(copy, embedding_rows.values)) copy.reset();
      output_ids.clear();
    }
    place(head.name, output_ids, head_rows);
  }

  void check_vocabulary() {
    Config& config = decoder_.config;
    const Vocabulary& vocabulary = decoder_.vocabulary;
    const auto size = [&](int64_t table_rows, const TokenRows& rows) {
      if (!rows.defined()) return table_rows;
      const int64_t total = table_rows + rows.ids.ge(table_rows).sum().item<int64_t>();
      if (const auto last = rows.ids.max().item<int64_t>(); last >= total) {
        throw InputError("{}: trainable_token_indices has token {}, but the model has {} tokens. Is this its base?",
                         adapter_.place, last, table_rows);
      }
      return total;
    };
    config.vocabulary = size(vocabulary.embedding.weight.in, vocabulary.embedding_rows);
    const int64_t outputs = size(vocabulary.head_in_use(config).weight.out, vocabulary.head_rows_in_use(config));
    if (outputs != config.vocabulary) {
      throw InputError("{}: gives {} {} rows and {} {}; the new tokens need rows in both", adapter_.place,
                       vocabulary.embedding.name, config.vocabulary, vocabulary.head.name, outputs);
    }
  }

  void replace_parameters() {
    const auto replace_weight = [&](Projection& projection, bool transposed) {
      Tensor& slot = modules_[loaded_name(projection.name)].weight;
      if (!slot.defined()) return;
      const int64_t out = projection.weight.out;
      const int64_t in = projection.weight.in;
      projection.weight = ops::Weight::of(take(slot, {transposed ? in : out, transposed ? out : in}), transposed);
      decoder_.overlaid.insert(projection.name + ".weight");
    };
    if (decoder_.positions) replace_weight(*decoder_.positions, true);
    for (Projection* projection : decoder_.projections())
      replace_weight(*projection, decoder_.config.transposed_weights);
    for (const Parameter& vector : decoder_.base_parameters()) {
      ModuleTensors& module = modules_[vector.name.substr(0, vector.name.rfind('.'))];
      Tensor& slot = vector.name.ends_with(".bias") ? module.bias : module.weight;
      if (!slot.defined()) continue;
      *vector.tensor = own_floats(take(slot, vector.tensor->sizes()));
      decoder_.overlaid.insert(vector.name);
    }
  }

  void attach(const Site& site, const std::string& module) {
    ModuleTensors& tensors = modules_[module];
    const bool embedding = site.kind == Site::Kind::kEmbedding;
    if (*site.adapter || (!tensors.a.defined() && !tensors.b.defined()) || tensors.is_embedding != embedding) return;
    const PeftNames names(module, embedding);
    const int64_t rank = config_.rank_of(site.path) * site.copies;
    LowRank adapter{own_floats(take(tensors.a, {rank, site.in}, names.a)),
                    own_floats(take(tensors.b, {site.out, rank}, names.b)), config_.scale_of(site.path),
                    config_.dropout, config_.dora && site.copies == 1};
    if (adapter.dora) adapter.magnitude = own_floats(take(tensors.magnitude, {site.out}, names.magnitude));
    if (config_.lora_bias && site.copies == 1 && !embedding && tensors.lora_bias.defined())
      adapter.bias = own_floats(take(tensors.lora_bias, {site.out}));
    *site.adapter = std::move(adapter);
  }

  void attach_low_ranks() {
    const std::vector<Site> sites = sites_of(decoder_);
    for (size_t i = 0; i < sites.size(); ++i) {
      const Site& site = sites[i];
      const std::string module = module_of(sites, i);
      if (site.kind == Site::Kind::kExpertsIn) {  // Inside the other projection's adapter, or alone.
        attach(site, module + ".base_layer");
        const ModuleTensors& outer = modules_[module];
        const auto fits = [](const Tensor& factor, int64_t axis, int64_t size) {
          return factor.defined() && factor.dim() == 2 && factor.size(axis) == size;
        };
        if (!fits(outer.a, 1, site.in) || !fits(outer.b, 0, site.out)) continue;
      }
      attach(site, module);
    }
    // With transformers 4, the router and each expert's projections were modules like any other.
    for (Projection* each : decoder_.projections())
      attach({Site::Kind::kLinear, each->name, &each->adapter, each->weight.in, each->weight.out}, each->name);
  }

  Decoder& decoder_;
  const formats::PeftAdapter& adapter_;
  const formats::LoraConfig& config_;
  std::map<std::string, ModuleTensors> modules_;
};

}  // namespace

void load_adapter(Decoder& decoder, const formats::PeftAdapter& adapter) {
  AdapterLoader(decoder, adapter).load();
  mark_trained_overlays(decoder, adapter.config);
}

void mark_trained_overlays(Decoder& decoder, const formats::LoraConfig& config) {
  std::set<std::string> adapted;
  for (const Projection* projection : decoder.projections()) {
    if (projection->adapter) adapted.insert(projection->name);
  }
  for (const Parameter& parameter : decoder.base_parameters()) {
    const std::string module = parameter.name.substr(0, parameter.name.rfind('.'));
    const bool bias_trains = config.bias == "all" || (config.bias == "lora_only" && adapted.contains(module));
    if (!config.saves(loaded_name(module)) && !(bias_trains && parameter.name.ends_with(".bias"))) continue;
    decoder.overlaid.insert(parameter.name);
    decoder.overlaid_and_trained.insert(parameter.name);
  }
}

}  // namespace graft::model
