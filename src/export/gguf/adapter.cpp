// A LoRA adapter for llama.cpp: an A and a B for each weight, and nothing else.
#include "base/log.h"
#include "base/spelling.h"
#include "export/adapter_folders.h"
#include "export/gguf.h"
#include "export/gguf/prompts.h"
#include "export/gguf/slots.h"
#include "model/adapters/loading.h"
#include "model/adapters/sites.h"
#include "text/tokenizer/files/load.h"

namespace graft::exporting {
namespace {

using formats::ModuleTensors;
using Kind = gguf::Slot::Kind;

constexpr const char* kTemplateFile = "chat_template.jinja";

// The weight `name` changes by b a. Experts have one more dimension in front.
struct Factors {
  std::string name;
  Tensor a, b;
  bool exact = false;  // Written in f32, whatever type was asked for.
};

[[noreturn]] void refuse(std::string_view what) {
  throw InputError("a GGUF adapter can't hold {}; export a whole model, with {} {}", what, spell("to", "gguf"),
                   spell("merge"));
}

void check_tokens(const Source& source) {
  if (source.peft->new_input_rows.defined() || source.peft->new_output_rows.defined()) refuse("new tokens");
  if (!text::has_tokenizer(source.text_folder) || !text::has_tokenizer(source.base_folder)) return;
  if (text::Tokenizer::load(source.text_folder).size() > text::Tokenizer::load(source.base_folder).size())
    refuse("new tokens");
}

void check_parts(const Source& source, const std::string& module, const ModuleTensors& tensors) {
  if (source.peft->config.dora) refuse("DoRA's magnitudes");  // Before training, the tensors don't show it.
  if (tensors.lora_bias.defined()) refuse(fmt::format("the lora_bias of {}", module));
  if (tensors.bias.defined()) refuse(fmt::format("the trained bias of {}", module));
  if (tensors.token_rows.defined() && tensors.a.defined())
    refuse(fmt::format("both a LoRA on {} and trained token rows of it", module));
  // Beside a LoRA or token rows PEFT saves the table itself. It never trains, and is left out if it is the base's.
  const bool is_adapted = tensors.a.defined() || tensors.token_rows.defined();
  if (tensors.weight.defined() && (!is_adapted || source.adapter.saves(module + ".weight")))
    refuse(fmt::format("the whole weight of {}", module));
}

void check_slot(const gguf::Slot& slot, const std::string& module, bool tied_head) {
  // A tied model has one tensor for both tables, and llama.cpp would apply a LoRA on it to both.
  if (tied_head && (slot.kind == Kind::kTokens || slot.kind == Kind::kHead))
    refuse(fmt::format("a LoRA on {} while the head is tied to the embedding", module));
  if (!slot.takes_lora) refuse(fmt::format("a LoRA on {}, which llama.cpp can't apply", module));
  if (slot.kind == Kind::kPositions || slot.kind == Kind::kExpert) refuse(fmt::format("a LoRA on {}", module));
}

class Converter {
 public:
  explicit Converter(const Source& source)
      : source_(source),
        config_(source.decoder.config),
        architecture_(gguf::describe(config_)),
        slots_(gguf::slots_of(config_, architecture_)) {
    check_tokens(source);
    if (source.adapter.new_tokens > 0) refuse("new tokens");
    const std::vector<model::Site> sites = model::sites_of(source.decoder, source.adapter);
    std::map<std::string, const model::Site*> parameters;  // By the module that PEFT saves them under.
    for (size_t i = 0; i < sites.size(); ++i) {
      if (sites[i].is_parameter() && source.adapter.low_ranks.contains(sites[i].key))
        parameters[model::module_of(sites, i, source.adapter)] = &sites[i];
    }
    for (const auto& [path, tensors] : model::text_modules_of(*source.peft, config_.names)) {
      check_parts(source_, config_.names.with_stored_prefix(path), tensors);
      parameters.contains(path) ? add_parameter(*parameters.at(path)) : add(path, tensors);
    }
  }

  const std::string& architecture() const { return architecture_.name; }
  const std::vector<Factors>& factors() const { return factors_; }

 private:
  void add(const std::string& path, const ModuleTensors& tensors) {
    const std::string module = config_.names.with_stored_prefix(path);
    if (tensors.token_rows.defined()) return add_token_rows(module);
    if (!slots_.contains(module)) refuse(fmt::format("a LoRA on {}", module));
    for (auto [each, end] = slots_.equal_range(module); each != end; ++each) {
      const gguf::Slot& slot = each->second;
      check_slot(slot, module, config_.tied_head);
      const Tensor a = data_of(tensors.a);
      const Tensor b = data_of(tensors.b).to(at::kFloat) * source_.peft->config.scale_of(path);
      factors_.push_back({slot.name, slot.kind == Kind::kTokens ? a.t() : slot.arrange_inputs(a), slot.arrange(b)});
    }
  }

  // A LoRA on a table can change as many rows as its rank, exactly.
  void add_token_rows(const std::string& module) {
    if (config_.tied_head)
      refuse(fmt::format("the trained token rows of {} while the head is tied to the embedding", module));
    const model::Vocabulary& vocabulary = source_.decoder.vocabulary;
    const bool is_input = module == config_.names.tokens;
    const model::LowRank update =
        is_input ? model::rows_as_low_rank(vocabulary.embedding.weight, source_.adapter.embedding_rows)
                 : model::rows_as_low_rank(vocabulary.head.weight, source_.adapter.head_rows);
    const gguf::Slot& slot = slots_.find(module)->second;
    check_slot(slot, module, config_.tied_head);
    factors_.push_back({slot.name, is_input ? update.a.t() : update.a, slot.arrange(update.b), /*exact=*/true});
  }

  // Adds a router or a stack of experts. In a stack, A is [experts × rank, in], B is [out, rank × experts], and gate
  // and up are one weight.
  void add_parameter(const model::Site& site) {
    const model::LowRank& update = source_.adapter.low_ranks.at(site.key);
    const Tensor a = data_of(update.a), b = data_of(update.b) * update.scale;
    if (!site.is_stack()) return factors_.push_back({slots_.find(site.key)->second.name, a, b});
    const model::MixtureConfig& mixture = config_.mixture;
    const auto modules =
        site.kind == model::Site::Kind::kExpertsIn ? mixture.expert.in : std::vector{mixture.expert.out};
    const std::vector<Tensor> bs = b.chunk(std::ssize(modules));
    for (size_t i = 0; i < modules.size(); ++i) {
      const std::string first =
          fmt::format("{}.{}.{}.0.{}", config_.names.blocks, site.block, mixture.experts_name, modules[i]);
      for (auto [each, end] = slots_.equal_range(first); each != end; ++each) {
        factors_.push_back({each->second.name, a.unflatten(0, {mixture.experts, -1}),
                            each->second.arrange(bs[i]).unflatten(1, {-1, mixture.experts}).permute({2, 0, 1})});
      }
    }
  }

  const Source& source_;
  const model::Config& config_;
  gguf::Architecture architecture_;
  gguf::Slots slots_;
  std::vector<Factors> factors_;
};

gguf::Prompts prompts_of(const fs::path& folder, std::span<const int32_t> stops) {
  if (!text::has_tokenizer(folder)) return {};
  return gguf::read_prompts(folder, text::Tokenizer::load(folder), stops);
}

// llama.cpp takes the template and the special tokens from the base, unless flags say otherwise.
void advise_on_prompts(const Source& source, const fs::path& folder) {
  const gguf::Prompts base = prompts_of(source.base_folder, stop_tokens(source.base_folder));
  const gguf::Prompts tuned = prompts_of(source.text_folder, source.stops);
  std::string flags;
  if (tuned.chat_template && tuned.chat_template != base.chat_template) {
    write_file(folder / kTemplateFile, *tuned.chat_template);
    flags = fmt::format(" --jinja --chat-template-file {}", kTemplateFile);
  }
  for (const auto& [key, value] : tuned.switches) {
    if (base.switches.contains(key) && base.switches.at(key) == value) continue;
    const bool* flag = std::get_if<bool>(&value);
    flags += flag != nullptr ? fmt::format(" --override-kv {}=bool:{}", key, *flag)
                             : fmt::format(" --override-kv {}=int:{}", key, std::get<uint32_t>(value));
  }
  if (!flags.empty())
    log::warn("a GGUF adapter can't carry the template and tokens that it was trained with; give llama.cpp{}", flags);
}

}  // namespace

void check_gguf_adapter(const Source& source) { const Converter converter(source); }

void write_gguf_adapter(const Source& source, GgufType type, const fs::path& file) {
  const Converter converter(source);
  // With an alpha of 0, llama.cpp applies no scale of its own. Each module's scale is already multiplied into its B.
  const formats::GgufMetadata metadata = {{"general.architecture", converter.architecture()},
                                          {"general.type", "adapter"},
                                          {"adapter.type", "lora"},
                                          {"adapter.lora.alpha", 0.0F}};
  std::vector<formats::GgufTensor> tensors;
  for (const auto& [name, a, b, exact] : converter.factors()) {
    tensors.push_back({name + ".weight.lora_a", a.sizes().vec(), exact ? GgufType::kF32 : type});
    tensors.push_back({name + ".weight.lora_b", b.sizes().vec(), exact ? GgufType::kF32 : type});
  }
  formats::GgufWriter writer(file, metadata, std::move(tensors));
  for (const Factors& factors : converter.factors()) {
    gguf::append(writer, factors.a);
    gguf::append(writer, factors.b);
  }
  writer.commit();
  advise_on_prompts(source, file.parent_path());
}

model::Adapter gguf_adapter_as_stored(const Source& source, GgufType type) {
  const auto stored = [type](const Tensor& factor) { return formats::gguf_round_trip(factor, type).to(at::kFloat); };
  model::Adapter rounded = source.adapter;
  for (const model::Site& site : model::sites_of(source.decoder)) {
    if (!rounded.low_ranks.contains(site.key)) continue;
    model::LowRank& adapter = rounded.low_ranks.at(site.key);
    adapter.a = site.kind == model::Site::Kind::kEmbedding ? stored(adapter.a.t()).t().contiguous() : stored(adapter.a);
    adapter.b = stored(adapter.b * std::exchange(adapter.scale, 1));
  }
  return rounded;
}

}  // namespace graft::exporting
