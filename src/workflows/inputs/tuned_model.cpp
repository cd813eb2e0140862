#include "workflows/inputs/tuned_model.h"

#include "base/log.h"
#include "base/spelling.h"
#include "hub/hub.h"
#include "model/adapters/loading.h"
#include "model/weights/identity.h"
#include "model/weights/loading.h"
#include "model/weights/placing.h"
#include "workflows/inputs/adapter_base.h"
#include "workflows/inputs/model_folder.h"

namespace graft::workflows {
namespace {

fs::path named_base_of(const formats::PeftAdapter& adapter, const fs::path& folder) {
  if (adapter.base_model.empty())
    throw InputError("{}: doesn't name its base model; give {}", folder.string(), spell("model"));
  try {
    return find_model(hub::ModelFolder{{}, adapter.base_model, adapter.base_revision}.pinned()).path;
  } catch (const InputError& error) {
    throw InputError("{}. It is the base of {}; if it has moved, give its new place as {}", error.what(),
                     folder.string(), spell("model"));
  }
}

// torchtune's epoch folders hold an adapter beside weights that it is already merged into. If the adapter has no record
// of its base's weights, the only sign of that is that it names another folder as its base.
void check_not_applied_twice(const ModelFolders& folders) {
  const formats::PeftAdapter& adapter = *folders.peft;
  std::error_code missing;
  if (adapter.base_record || adapter.base_model.empty() ||
      !fs::equivalent(folders.base_folder, folders.adapter_folder, missing) ||
      fs::equivalent(folders.base_folder, adapter.base_model, missing))
    return;
  throw InputError(
      "{}: its adapter is for {}, and may already be merged into the weights beside it. Give the folder as only one of "
      "{} and {}; or add {} to apply the adapter to those weights",
      folders.adapter_folder.string(), adapter.base_model, spell("model"), spell("adapter"),
      spell("allow-different-base"));
}

}  // namespace

void ModelSpec::declare(Options& options) {
  options.insert(
      options.end(),
      {{.name = "model",
        .target = &model,
        .help = "A folder, FILE.gguf, [hf://]owner/name[@revision] or s3://bucket/folder (default: the adapter's base)",
        .placeholder = "MODEL"},
       {.name = "adapter",
        .target = &adapter,
        .help = "A run, a checkpoint or any PEFT LoRA adapter",
        .placeholder = "ADAPTER"},
       {.name = "quantization",
        .target = &quantization,
        .help = "The base model's quantisation (default: as the adapter was trained)",
        .choices = {"none", "nf4"}},
       allow_different_base_option(allow_different_base)});
  text.declare_template(options);
}

TunedModel::TunedModel(const ModelSpec& spec, const ops::Backend& backend, model::WeightUse use)
    : ModelFolders(spec.model, spec.adapter), decoder(load_base(base_folder)) {
  nf4 = is_nf4(decoder.config, spec.quantization);
  adapter = load_adapter(spec, decoder);
  ModelText text = load_model_text(base_folder, adapter_folder, spec.text);
  format = std::move(text.format);
  stops = std::move(text.stops);
  text_folder = text.folder;
  edited_text_ = text.edited;
  use.quantized = nf4;
  model::make_ready(decoder, adapter, backend, parallel::Group(), use);
}

ModelFolders::ModelFolders(const std::string& model, const std::string& named_adapter) {
  if (model.empty() && named_adapter.empty())
    throw InputError("{} or {} is required", spell("model"), spell("adapter"));
  const auto resolve = [](const std::string& source) { return source.empty() ? fs::path() : find_model(source).path; };
  fs::path& base = base_folder = resolve(model);
  adapter_folder = resolve(named_adapter);
  // A run's folder may be named by either option, whether it holds an adapter or a whole model.
  if (adapter_folder.empty() && formats::holds_adapter(base) && !fs::exists(base / "config.json"))
    std::swap(base, adapter_folder);
  if (base.empty() && !formats::holds_adapter(formats::adapter_files_in(adapter_folder)) &&
      fs::exists(adapter_folder / "config.json"))
    std::swap(base, adapter_folder);
  if (adapter_folder.empty() && formats::holds_adapter(base)) {
    log::info("{}: using the model's weights alone; {} without {} puts the adapter there on its own base",
              base.string(), spell("adapter"), spell("model"));
  }
  if (adapter_folder.empty()) return;

  peft = formats::read_peft_adapter(adapter_folder);
  if (base.empty()) base = named_base_of(*peft, adapter_folder);
}

model::Adapter ModelFolders::load_adapter(const ModelSpec& spec, const model::Decoder& base) const {
  if (!peft) return {};
  if (!spec.allow_different_base) check_not_applied_twice(*this);
  const BaseInUse in_use{
      name_of_model_in(base_folder), model::identify(base),     is_nf4(base.config, spec.quantization),
      !spec.quantization.empty(),    spec.allow_different_base, four_bit_format_of(base_folder)};
  if (const auto difference = check_adapter_base(adapter_folder, in_use))
    log::warn("{}: {}", adapter_folder.string(), *difference);
  return model::load_adapter(base, *peft);
}

bool ModelFolders::is_nf4(const model::Config& config, const std::string& quantization) const {
  if ((config.is_bitsandbytes() && quantization == "none") || (config.is_quantized_gguf() && quantization == "nf4"))
    throw InputError("{}: {} is stored in {}; give the original as {}", spell("quantization", quantization),
                     name_of_model_in(base_folder), config.quantization.name, spell("model"));
  if (config.is_quantized_gguf()) return false;
  if (config.is_bitsandbytes() || !quantization.empty()) return quantization != "none";
  return peft && trained_on_nf4(adapter_folder).value_or(false);
}

const data::TextFormat& TunedModel::text() const {
  if (!format) throw InputError("the model has no tokenizer, so it can't read or write text");
  return *format;
}

}  // namespace graft::workflows
