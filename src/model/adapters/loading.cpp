#include "model/adapters/loading.h"

#include <fmt/ranges.h>

#include <set>

#include "model/adapters/sites.h"

namespace graft::model {
namespace {

using formats::ModuleTensors;
using formats::PeftNames;

constexpr int64_t kPiece = 1 << 22;  // A table is read this many values at a time, so it is never widened whole.

bool same_values(const Tensor& a, const Tensor& b) {
  if (!a.defined() || !b.defined() || a.sizes() != b.sizes()) return false;
  const bool same = std::ranges::equal(a.flatten().split(kPiece), b.flatten().split(kPiece),
                                       [](auto& x, auto& y) { return x.to(at::kFloat).equal(y.to(at::kFloat)); });
  formats::release_pages(a);
  return same;
}

Tensor own_floats(const Tensor& tensor) { return tensor.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true); }

// Takes a saved adapter's tensors one by one. Whatever is left at the end is an error.
class AdapterLoader {
 public:
  AdapterLoader(const Decoder& decoder, const formats::PeftAdapter& saved)
      : decoder_(decoder),
        embedding_(decoder.vocabulary.embedding),
        head_(decoder.vocabulary.head),
        saved_(saved),
        config_(saved.config),
        modules_(text_modules_of(saved, decoder.config.names)) {}

  Adapter load() && {
    if (saved_.tensors.empty()) throw InputError("{}: holds no tensors", saved_.place);
    take_tables();
    take_new_rows();
    take_token_rows();
    count_new_tokens();
    take_replacements();
    take_low_ranks();
    if (adapter_.embedding_rows.defined() && decoder_.config.normalizes_embedding)
      throw InputError("{}: has trained token rows, with which PEFT drops this model's norm on its embeddings",
                       saved_.place);
    for (const auto& [module, left] : modules_) {
      for (const Tensor& tensor :
           {left.a, left.b, left.lora_bias, left.magnitude, left.weight, left.bias, left.token_rows}) {
        if (tensor.defined())
          refuse(tensor, "can't be applied: the model and adapter_config.json have no place for it. Is this its base?");
      }
    }
    return std::move(adapter_);
  }

 private:
  std::string path_of(const Projection& projection) const { return decoder_.config.names.loaded_name(projection.name); }
  ModuleTensors& tensors_of(const Projection& projection) { return modules_[path_of(projection)]; }
  bool is_tied() const { return decoder_.vocabulary.is_tied(adapter_); }
  Tensor values_of(const Projection& table) const { return decoder_.table_under(table, adapter_).weight.dense(); }
  int64_t rows_in(const Projection& table) const { return decoder_.table_under(table, adapter_).weight.stored_rows(); }

  [[noreturn]] void refuse(const Tensor& tensor, const std::string& cause) const {
    for (const auto& [name, each] : saved_.tensors) {
      if (each.is_same(tensor)) throw InputError("{}: tensor {} {}", saved_.place, name, cause);
    }
    throw InputError("{}: a tensor of the {} beside it {}", saved_.place, formats::kNewEmbeddingsFile, cause);
  }

  Tensor take(Tensor& slot, at::IntArrayRef shape, const std::string& name = {}) const {
    if (!slot.defined()) throw InputError("{}: tensor {} is missing", saved_.place, name);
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

  // Takes at least `least` rows of the hidden size. The result is undefined if the slot is.
  Tensor take_rows(Tensor& slot, int64_t least) const {
    if (!slot.defined()) return {};
    return take(slot, {std::max(least, slot.dim() > 0 ? slot.size(0) : 0), decoder_.config.hidden});
  }

  // PEFT often saves a table that hasn't changed, which needn't be held twice.
  void replace_table(const Projection& table, const Tensor& values) {
    if (!values.defined() || same_values(values, values_of(table))) return;
    adapter_.replacements[table.name + ".weight"] = {.value = values, .transposed = table.weight.transposed};
  }

  // PEFT's copy of a saved table breaks the tie, unless ensure_weight_tying is set.
  void take_tables() {
    const Tensor input = take_rows(tensors_of(embedding_).weight, decoder_.config.vocabulary);
    const Tensor output = take_rows(tensors_of(head_).weight, decoder_.config.vocabulary);
    const bool saved = config_.saves(path_of(embedding_)) || config_.saves(path_of(head_));
    const bool alike = same_values(output, input);
    if (saved ? !(alike && config_.ensure_weight_tying) : input.defined() && output.defined() && !alike)
      untie_head(decoder_, adapter_);
    if (is_tied()) return replace_table(embedding_, input.defined() ? input : output);
    replace_table(embedding_, input);
    replace_table(head_, output);
  }

  // vLLM 0.11 keeps the rows of new tokens in a file of their own.
  void take_new_rows() {
    Tensor input = saved_.new_input_rows;
    Tensor output = saved_.new_output_rows;
    input = take_rows(input, 1);
    output = take_rows(output, 1);
    if (is_tied() && !output.defined()) output = input;
    const int64_t first = rows_in(embedding_);
    // A LoRA that was trained on the grown table reaches the new rows too, so they must become part of the table.
    const auto reaches_new_rows = [first](const Tensor& factor, int64_t axis) {
      return factor.defined() && factor.dim() == 2 && factor.size(axis) > first;
    };
    const auto append = [&](const Projection& table, TokenRows& rows, const Tensor& values, bool joins_table) {
      if (!values.defined()) return;
      if (joins_table) {
        untie_head(decoder_, adapter_);
        replace_table(table, at::cat({values_of(table), values}));
      } else {
        rows = {at::arange(first, first + values.size(0)), own_floats(values)};
      }
    };
    append(embedding_, adapter_.embedding_rows, input, reaches_new_rows(tensors_of(embedding_).a, 1));
    append(head_, adapter_.head_rows, output, reaches_new_rows(tensors_of(head_).b, 0));
  }

  // These are PEFT's trainable tokens.
  void take_token_rows() {
    const std::vector<int64_t> input_ids = config_.token_ids_of(path_of(embedding_), true);
    std::vector<int64_t> output_ids = config_.token_ids_of(path_of(head_), false);
    const auto take_for = [&](const Projection& table, const std::vector<int64_t>& ids, TokenRows& rows) {
      if (ids.empty() || rows.defined()) return;
      if (std::set(ids.begin(), ids.end()).size() < ids.size())
        throw InputError("{}: trainable_token_indices has a token twice", saved_.place);
      const Tensor values = take(tensors_of(table).token_rows, {std::ssize(ids), decoder_.config.hidden},
                                 PeftNames(path_of(table)).token_rows);
      rows = {at::tensor(ids), own_floats(values)};
    };
    take_for(embedding_, input_ids, adapter_.embedding_rows);
    if (is_tied() && !input_ids.empty() && (output_ids.empty() || output_ids == input_ids)) {
      Tensor& copy = tensors_of(head_).token_rows;
      if (same_values(copy, adapter_.embedding_rows.values)) copy.reset();
      output_ids.clear();
    }
    take_for(head_, output_ids, adapter_.head_rows);
  }

  void count_new_tokens() {
    const auto size = [&](const Projection& table, const TokenRows& rows) {
      const int64_t table_rows = rows_in(table);
      if (!rows.defined()) return table_rows;
      const int64_t total = table_rows + rows.ids.ge(table_rows).sum().item<int64_t>();
      if (const auto last = rows.ids.max().item<int64_t>(); last >= total) {
        throw InputError("{}: trainable_token_indices has token {}, but the model has {} tokens. Is this its base?",
                         saved_.place, last, table_rows);
      }
      return total;
    };
    const int64_t inputs = size(embedding_, adapter_.embedding_rows);
    const int64_t outputs = size(head_, decoder_.vocabulary.head_rows(adapter_));
    if (outputs != inputs) {
      throw InputError("{}: gives {} {} rows and {} {}; the new tokens need rows in both", saved_.place,
                       embedding_.name, inputs, head_.name, outputs);
    }
    decoder_.config.check_vocabulary(inputs);
    adapter_.new_tokens = inputs - decoder_.config.vocabulary;
  }

  // An adapter that was made with transformers 4 has the checkpoint's own names.
  Tensor& slot_for(const std::string& parameter) {
    const std::string module = parameter.substr(0, parameter.rfind('.'));
    const auto member = parameter.ends_with(".bias") ? &ModuleTensors::bias : &ModuleTensors::weight;
    Tensor& renamed = modules_[decoder_.config.names.loaded_name(module)].*member;
    return renamed.defined() ? renamed : modules_[module].*member;
  }

  void take_replacements() {
    const auto take_matrix = [&](const Projection& projection, bool transposed) {
      const std::string name = projection.name + ".weight";
      if (!slot_for(name).defined()) return;
      const int64_t out = projection.weight.out;
      const int64_t in = projection.weight.in;
      const Tensor value = take(slot_for(name), {transposed ? in : out, transposed ? out : in});
      adapter_.replacements[name] = {.value = value, .transposed = transposed};
    };
    if (decoder_.positions) take_matrix(*decoder_.positions, true);
    for (const Projection* projection : decoder_.projections())
      take_matrix(*projection, decoder_.config.transposed_weights);
    for (const ConstParameter& vector : decoder_.parameters(no_adapter())) {
      Tensor& slot = slot_for(vector.name);
      if (slot.defined() && !decoder_.is_bare(vector.name))
        adapter_.replacements[vector.name] = {own_floats(take(slot, vector.tensor->sizes()))};
    }
  }

  void take_low_rank(const Site& site, const std::string& module) {
    ModuleTensors& tensors = modules_[module];
    const bool embedding = site.kind == Site::Kind::kEmbedding;
    if (adapter_.low_ranks.contains(site.key) || (!tensors.a.defined() && !tensors.b.defined()) ||
        tensors.is_embedding != embedding)
      return;
    const PeftNames names(module, embedding);
    const int64_t rank = config_.rank_of(site.path) * site.copies;
    LowRank low_rank{own_floats(take(tensors.a, {rank, site.in}, names.a)),
                     own_floats(take(tensors.b, {site.out, rank}, names.b)), config_.scale_of(site.path),
                     config_.dropout, config_.dora && !site.is_stack()};
    if (low_rank.dora) low_rank.magnitude = own_floats(take(tensors.magnitude, {site.out}, names.magnitude));
    if (config_.lora_bias && !site.is_stack() && !embedding && tensors.lora_bias.defined())
      low_rank.bias = own_floats(take(tensors.lora_bias, {site.out}));
    adapter_.low_ranks[site.key] = std::move(low_rank);
  }

  void take_low_ranks() {
    const std::vector<Site> sites = sites_of(decoder_, adapter_);
    for (size_t i = 0; i < sites.size(); ++i) {
      const Site& site = sites[i];
      const std::string module = module_of(sites, i, no_adapter());
      // The first stack's update is nested inside the second's, unless it is alone. Only its shape tells then.
      if (site.kind == Site::Kind::kExpertsIn) {
        take_low_rank(site, module + ".base_layer");
        const ModuleTensors& outer = modules_[module];
        const auto fits = [](const Tensor& factor, int64_t axis, int64_t size) {
          return factor.defined() && factor.dim() == 2 && factor.size(axis) == size;
        };
        if (!fits(outer.a, 1, site.in) || !fits(outer.b, 0, site.out)) continue;
      }
      take_low_rank(site, module);
    }
    // With transformers 4, the router and each expert's projections were modules like any other.
    for (const Projection* each : decoder_.projections())
      take_low_rank({Site::Kind::kLinear, each->name, each->name, each->weight.in, each->weight.out}, each->name);
  }

  const Decoder& decoder_;
  const Projection& embedding_;
  const Projection& head_;
  const formats::PeftAdapter& saved_;
  const formats::LoraConfig& config_;
  std::map<std::string, ModuleTensors> modules_;
  Adapter adapter_;
};

}  // namespace

Adapter load_adapter(const Decoder& decoder, const formats::PeftAdapter& saved) {
  return AdapterLoader(decoder, saved).load();
}

std::map<std::string, ModuleTensors> text_modules_of(const formats::PeftAdapter& saved, const ModuleNames& names) {
  std::map<std::string, ModuleTensors> modules;
  for (auto& [found, tensors] : formats::modules_of(saved)) {
    const std::string stored = names.with_stored_prefix(found);
    if (names.is_carried(stored)) {
      const bool is_low_rank_alone = !tensors.weight.defined() && !tensors.bias.defined() && tensors.b.defined();
      if (is_low_rank_alone && !tensors.b.any().item<bool>()) continue;
      throw InputError("{}: changes {}, which isn't part of the text model; use PEFT for this adapter", saved.place,
                       found);
    }
    // Only the prefix changes, so that an adapter from transformers 4 keeps its other names.
    const std::string path = ModuleNames{.loaded_prefixes = names.loaded_prefixes}.loaded_name(stored);
    if (saved.config.scale_of(path) != saved.config.scale_of(found) || modules.contains(path))
      throw InputError("{}: calls {} {}; load and save it with today's PEFT first", saved.place, path, found);
    modules[path] = std::move(tensors);
  }
  return modules;
}

void untie_head(const Decoder& decoder, Adapter& adapter) {
  const Vocabulary& vocabulary = decoder.vocabulary;
  if (!vocabulary.is_tied(adapter)) return;
  const Tensor values = vocabulary.head_under(adapter).weight.dense();
  adapter.replacements[vocabulary.head.name + ".weight"] = {values, Replacement::Role::kBaseCopy};
}

}  // namespace graft::model
