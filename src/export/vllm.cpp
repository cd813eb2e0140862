#include "export/vllm.h"

#include <ATen/ops/constant_pad_nd.h>

#include "base/spelling.h"
#include "export/narrowing.h"
#include "export/token_changes.h"
#include "model/adapters/loading.h"
#include "model/adapters/merging.h"
#include "model/adapters/sites.h"

namespace graft::exporting {
namespace {

using formats::ModuleTensors;
using formats::PeftNames;
using model::Site;

constexpr int64_t kMaxRanks[] = {8, 16, 32, 64, 128, 256, 320, 512};  // The values of --max-lora-rank.
constexpr int64_t kUsualNewTokens = 256;                              // The default of --lora-extra-vocab-size.
constexpr int64_t kMostNewTokens = 512;

Tensor padded(const Tensor& matrix, int64_t rows, int64_t columns) {
  if (!matrix.defined()) return at::zeros({rows, columns}, at::kFloat);
  if (matrix.size(0) == rows && matrix.size(1) == columns) return matrix;
  return at::constant_pad_nd(matrix, {0, columns - matrix.size(1), 0, rows - matrix.size(0)});
}

Tensor scaled(const Tensor& tensor, double factor) {
  return !tensor.defined() || factor == 1 ? tensor : tensor.to(at::kFloat) * factor;
}

bool same_adapter(const formats::PeftAdapter& a, const formats::PeftAdapter& b) {
  const auto settings = [](formats::LoraConfig config) {
    config.targets = config.target_parameters = {};  // vLLM finds the targets from the tensors' names.
    return to_json(config);
  };
  const auto same_entry = [](const auto& x, const auto& y) { return x.first == y.first && x.second.is_same(y.second); };
  return settings(a.config) == settings(b.config) && std::ranges::equal(a.tensors, b.tensors, same_entry) &&
         a.new_input_rows.is_same(b.new_input_rows) && a.new_output_rows.is_same(b.new_output_rows);
}

class Converter {
 public:
  Converter(const Source& source, VllmRelease release)
      : source_(source),
        release_(release),
        base_(source.decoder),
        modules_(model::text_modules_of(*source.peft, base_.config.names)) {
    for (const Site& site : model::sites_of(base_)) {
      const bool is_positions = site.kind == Site::Kind::kEmbedding && site.key != base_.config.names.tokens;
      if (!site.is_parameter() && !is_positions) sites_.emplace(site.path, site);
    }
    for (const model::Projection* projection : base_.projections()) base_biases_[projection->name] = projection->bias;
  }

  VllmAdapter convert(Training training) && {
    const formats::PeftAdapter& from = *source_.peft;
    formats::PeftAdapter& to = result_.adapter;
    to = {.base_model = from.base_model,
          .base_revision = from.base_revision,
          .base_is_transposed = from.base_is_transposed,
          .base_record = from.base_record};
    if (from.config.dora) refuse("DoRA");
    for (const auto& [module, tensors] : modules_) check_module(module, tensors);
    take_tokens(token_changes(source_, training));
    std::erase_if(modules_, [&](const auto& entry) {
      const auto& [module, tensors] = entry;
      return !tensors.a.defined() && !tensors.bias.defined() && !(is_table(module) && to.new_input_rows.defined());
    });
    if (modules_.empty()) refuse("an adapter with no low-rank update");
    to.config = settings();
    for (const auto& [module, tensors] : modules_) add(sites_.at(module), tensors);
    model::name_adapted_sites(base_, adapted_sites_, to.config);
    check_family();
    result_.differs = !same_adapter(from, to);
    return std::move(result_);
  }

 private:
  std::string_view name() const { return release_ == VllmRelease::k011 ? "vLLM 0.11.0" : "vLLM 0.12.0"; }
  bool is_table(const std::string& module) const { return sites_.contains(module) && sites_.at(module).block < 0; }
  bool adapts_tables() const { return base_.config.exports.vllm == model::VllmLora::kBlocksAndTables; }

  [[noreturn]] void refuse(std::string_view what, std::string_view other_way = {}) const {
    throw InputError("{}: {} can't apply {}; export to merged{}", source_.peft->place, name(), what, other_way);
  }

  void check_module(const std::string& module, const ModuleTensors& tensors) const {
    if (tensors.weight.defined() && !is_table(module)) refuse(fmt::format("the whole weight of {}", module));
    if (!sites_.contains(module)) {
      if (!tensors.a.defined()) refuse(fmt::format("the trained bias of {}", module));
      // vLLM has other names for the router and the experts than PEFT has, and skips a name that it doesn't have.
      refuse(fmt::format("the LoRA on {}", module),
             base_.config.mixture.experts > 0
                 ? ", or train with " + spell("lora-targets", "q_proj,k_proj,v_proj,o_proj")
                 : "");
    }
    if (!tensors.bias.defined() && !tensors.lora_bias.defined()) return;
    if (is_table(module)) refuse(fmt::format("the bias of {}", module));
    if (release_ != VllmRelease::k011) refuse(fmt::format("biases, such as that of {}", module), ", or to vllm-0.11");
  }

  void take_tokens(const TokenChanges& changes) {
    const int64_t count = changes.new_input_rows.defined() ? changes.new_input_rows.size(0) : 0;
    const size_t older = changes.older_ids.size();
    if (count > 0 && release_ != VllmRelease::k011) refuse("new tokens", ", or to vllm-0.11");
    if (count > kMostNewTokens) refuse(fmt::format("{} new tokens, only {}", count, kMostNewTokens));
    if (older > 0 && count == 0 && !changes.replaces_table && adapts_tables()) return take_rows_as_low_rank();
    if (const auto token = added_token_among(source_, changes.older_ids))
      refuse(fmt::format("the new token '{}', whose row lies inside the base's table", *token));
    if (older > 0) refuse(fmt::format("training on {} of the base's own rows of the embedding or the head", older));
    if (count == 0) return;
    result_.adapter.new_input_rows = changes.new_input_rows;
    result_.adapter.new_output_rows = changes.new_output_rows;
    // vLLM gives the new rows only to a table that has a LoRA, so a table without one gets a LoRA of zeros.
    for (const std::string& table : {base_.config.names.tokens, base_.config.names.head})
      modules_.try_emplace(base_.config.names.loaded_name(table));
  }

  // vLLM has no trained rows, but a LoRA on a table can change as many rows as its rank, exactly.
  void take_rows_as_low_rank() {
    const auto take = [&](const model::Projection& table, const model::TokenRows& rows) {
      if (!rows.defined()) return;
      ModuleTensors& tensors = modules_[base_.config.names.loaded_name(table.name)];
      if (tensors.a.defined()) refuse(fmt::format("both a LoRA on {} and trained rows of it", table.name));
      const model::LowRank update = model::rows_as_low_rank(base_.table_under(table, model::no_adapter()).weight, rows);
      tensors.a = update.a;
      tensors.b = update.b / source_.peft->config.scale_of(table.name);
    };
    take(base_.vocabulary.embedding, source_.adapter.embedding_rows);
    take(base_.vocabulary.head, base_.vocabulary.head_rows(source_.adapter));
  }

  // vLLM has one rank and one scale for all modules, and adds a bias unscaled. PEFT agrees with that at a scale of 1.
  formats::LoraConfig settings() const {
    const formats::LoraConfig& from = source_.peft->config;
    formats::LoraConfig config{.rank = 1, .alpha = from.alpha, .dropout = from.dropout, .rslora = from.rslora};
    for (const auto& [module, tensors] : modules_) {
      config.rank = std::max(config.rank, tensors.a.defined() ? tensors.a.size(0) : 0);
      config.lora_bias |= tensors.bias.defined() || tensors.lora_bias.defined();
    }
    if (config.rank > std::ranges::max(kMaxRanks))
      refuse(fmt::format("a rank of {}, only one up to {}", config.rank, std::ranges::max(kMaxRanks)));
    if (config.lora_bias || !from.rank_pattern.empty() || !from.alpha_pattern.empty()) {
      config.alpha = static_cast<double>(config.rank);
      config.rslora = false;
    }
    return config;
  }

  void add(const Site& site, const ModuleTensors& tensors) {
    formats::PeftAdapter& to = result_.adapter;
    const int64_t vocabulary = base_.vocabulary_size(source_.adapter);
    const bool is_embedding = site.kind == Site::Kind::kEmbedding;
    const double scale = source_.peft->config.scale_of(site.path);
    const double kept_scale = to.config.scale_of(site.path);
    const PeftNames names(site.path, is_embedding);
    to.tensors[names.a] = padded(tensors.a, to.config.rank, is_embedding ? vocabulary : site.in);
    to.tensors[names.b] = padded(scale == kept_scale ? tensors.b : scaled(tensors.b, scale / kept_scale),
                                 site.kind == Site::Kind::kHead ? vocabulary : site.out, to.config.rank);
    adapted_sites_.low_ranks.try_emplace(site.key);
    if (!to.config.lora_bias || site.kind != Site::Kind::kLinear) return;
    Tensor bias = tensors.lora_bias.defined() ? scaled(tensors.lora_bias, scale) : at::zeros({site.out}, at::kFloat);
    if (tensors.bias.defined()) bias = bias + (tensors.bias.to(at::kFloat) - base_biases_.at(site.key));
    to.tensors[names.lora_bias] = bias;
  }

  void check_family() {
    const std::string& family = base_.config.family;
    const bool has_tables = std::ranges::any_of(modules_, [&](const auto& entry) { return is_table(entry.first); });
    const bool adapts_blocks = base_.config.exports.vllm != model::VllmLora::kNone;
    if (adapts_blocks && (!has_tables || adapts_tables())) return;
    const std::string what = !adapts_blocks
                                 ? fmt::format("adapters on {} models", family)
                                 : fmt::format("adapters that change the embedding or the head of {} models", family);
    if (release_ == VllmRelease::k011) refuse(what);
    // This target also stands for later releases, which adapt more families.
    result_.warnings.push_back(fmt::format("{} takes no {}", name(), what));
  }

  const Source& source_;
  VllmRelease release_;
  const model::Decoder& base_;
  model::Adapter adapted_sites_;  // It has no tensors, and only says which sites the result updates.
  std::map<std::string, ModuleTensors> modules_;
  std::map<std::string, Site> sites_;  // The modules that vLLM can adapt.
  std::map<std::string, Tensor> base_biases_;
  VllmAdapter result_;
};

VllmAdapter convert(const Source& source, VllmRelease release, Training training) {
  if (source.peft == nullptr)
    throw InputError("the vLLM targets are for adapters; a whole model needs no export, since vLLM serves its folder");
  const at::NoGradGuard no_grad;
  return Converter(source, release).convert(training);
}

}  // namespace

VllmAdapter convert_for_vllm(const Source& source, VllmRelease release, std::optional<at::ScalarType> type) {
  VllmAdapter result = convert(source, release, Training::kDone);
  if (!type) return result;
  formats::PeftAdapter& adapter = result.adapter;
  for (auto& [name, tensor] : adapter.tensors) tensor = narrowed(tensor, *type, name, model::Rounding::kNearest);
  for (Tensor* rows : {&adapter.new_input_rows, &adapter.new_output_rows}) {
    if (rows->defined()) *rows = narrowed(*rows, *type, "of the new tokens' rows", model::Rounding::kNearest);
  }
  result.differs = !same_adapter(*source.peft, adapter);
  return result;
}

void check_for_vllm(const Source& source, VllmRelease release) {
  const VllmAdapter result = convert(source, release, Training::kAhead);
  if (!result.warnings.empty()) throw InputError("{}; export to merged", result.warnings.front());
}

std::vector<std::string> vllm_flags(const formats::PeftAdapter& adapter) {
  std::vector<std::string> flags = {"--enable-lora", "--max-lora-rank",
                                    std::to_string(*std::ranges::lower_bound(kMaxRanks, adapter.config.rank))};
  if (adapter.config.lora_bias) flags.emplace_back("--enable-lora-bias");
  if (adapter.new_input_rows.defined() && adapter.new_input_rows.size(0) > kUsualNewTokens)
    flags.insert(flags.end(), {"--lora-extra-vocab-size", std::to_string(kMostNewTokens)});
  return flags;
}

}  // namespace graft::exporting
