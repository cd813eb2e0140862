#include "formats/peft.h"

#include "formats/model_weights.h"

namespace graft::formats {
namespace {

constexpr const char* kConfigFile = "adapter_config.json";
constexpr const char* kBaseRecordKey = "graft_base";
constexpr std::string_view kPrefix = "base_model.model.";

struct Ending {
  std::string_view text;
  Tensor ModuleTensors::* part;  // Null for a copy that PEFT saves beside the one that it uses.
};

// The first ending that matches a tensor's name is used.
constexpr Ending kEndings[] = {{".lora_A.weight", &ModuleTensors::a},
                               {".lora_B.weight", &ModuleTensors::b},
                               {".lora_embedding_A", &ModuleTensors::a},
                               {".lora_embedding_B", &ModuleTensors::b},
                               {".lora_B.bias", &ModuleTensors::lora_bias},
                               {".lora_magnitude_vector", &ModuleTensors::magnitude},
                               {".lora_magnitude_vector.weight", &ModuleTensors::magnitude},
                               {".token_adapter.trainable_tokens_delta", &ModuleTensors::token_rows},
                               {".token_adapter.base_layer.weight", &ModuleTensors::weight},
                               {".base_layer.weight", &ModuleTensors::weight},
                               {".base_layer.bias", &ModuleTensors::bias},
                               {".modules_to_save.weight", nullptr},
                               {".modules_to_save.bias", nullptr},
                               {".original_module.weight", nullptr},
                               {".original_module.bias", nullptr},
                               {".weight", &ModuleTensors::weight},
                               {".bias", &ModuleTensors::bias}};

void read_new_rows(const fs::path& path, PeftAdapter& adapter) {
  for (const auto& [name, rows] : copy_weights(path)) {
    if ((name != "input_embeddings" && name != "output_embeddings") || rows.dim() != 2)
      throw InputError("{}: tensor {} isn't a matrix named input_embeddings or output_embeddings", path.string(), name);
    (name == "input_embeddings" ? adapter.new_input_rows : adapter.new_output_rows) = rows;
  }
}

Metadata metadata_of(const std::optional<BaseRecord>& record) {
  if (!record) return {};
  const Json json = {{"projections", record->weights.projections},
                     {"others", record->weights.others},
                     {"prequantized", record->weights.prequantized},
                     {"nf4", record->nf4},
                     {"fp4", record->fp4}};
  return {{kBaseRecordKey, json.dump()}};
}

}  // namespace

std::map<std::string, ModuleTensors> modules_of(const PeftAdapter& adapter) {
  std::map<std::string, ModuleTensors> modules;
  for (const auto& [name, tensor] : adapter.tensors) {
    const auto* ending = std::ranges::find_if(kEndings, [&](const Ending& each) { return name.ends_with(each.text); });
    if (ending == std::end(kEndings) || !name.starts_with(kPrefix) ||
        name.size() <= kPrefix.size() + ending->text.size())
      throw InputError("{}: tensor {} can't be applied: PEFT's LoRA has no tensor of such a name", adapter.place, name);
    const std::string module = name.substr(kPrefix.size(), name.size() - kPrefix.size() - ending->text.size());
    if (ending->part == nullptr) {
      const std::string used = fmt::format("{}{}{}", kPrefix, module, name.substr(name.rfind('.')));
      if (adapter.tensors.contains(used)) continue;
      throw InputError("{}: tensor {} can't be applied: PEFT reads it as {}", adapter.place, name, used);
    }
    Tensor& part = modules[module].*ending->part;
    if (part.defined()) throw InputError("{}: tensor {} is there under another name too", adapter.place, name);
    part = tensor;
    modules[module].is_embedding |= ending->text.starts_with(".lora_embedding");
  }
  return modules;
}

PeftNames::PeftNames(const std::string& module, bool is_embedding) {
  const std::string path = std::string(kPrefix) + module;
  a = path + (is_embedding ? ".lora_embedding_A" : ".lora_A.weight");
  b = path + (is_embedding ? ".lora_embedding_B" : ".lora_B.weight");
  lora_bias = path + ".lora_B.bias";
  magnitude = path + ".lora_magnitude_vector";
  token_rows = path + ".token_adapter.trainable_tokens_delta";
  token_table = path + ".token_adapter.base_layer.weight";
  weight = path + ".weight";
  bias = path + ".bias";
  adapted_weight = path + ".base_layer.weight";
  adapted_bias = path + ".base_layer.bias";
}

bool holds_adapter(const fs::path& folder) { return fs::exists(folder / kConfigFile); }

fs::path adapter_files_in(const fs::path& folder) {
  return !holds_adapter(folder) && holds_adapter(folder / kAdapterSubfolder) ? folder / kAdapterSubfolder : folder;
}

std::optional<BaseRecord> read_base_record(const fs::path& folder) {
  const fs::path path = adapter_files_in(folder) / kAdapterWeightsFile;
  const Metadata metadata = fs::exists(path) ? read_safetensors_metadata(path) : Metadata();
  if (!metadata.contains(kBaseRecordKey)) return std::nullopt;
  const std::string place = fmt::format("{}: {}", path.string(), kBaseRecordKey);
  const Settings record(parse_json(metadata.at(kBaseRecordKey), place), place);
  return BaseRecord{.weights = {.projections = record.get<std::string>("projections"),
                                .others = record.get<std::string>("others"),
                                .prequantized = record.get<bool>("prequantized")},
                    .nf4 = record.get<bool>("nf4"),
                    .fp4 = record.get("fp4", false)};
}

PeftAdapter read_peft_adapter(const fs::path& named) {
  const fs::path folder = adapter_files_in(named);
  const Settings settings = Settings::read(folder / kConfigFile);
  PeftAdapter adapter{.config = read_lora_config(settings),
                      .base_model = settings.get<std::string>("base_model_name_or_path", ""),
                      .base_revision = settings.get<std::string>("revision", ""),
                      .base_is_transposed = settings.get("fan_in_fan_out", false),
                      .tensors = copy_weights(find_adapter_weights(folder)),
                      .place = find_adapter_weights(folder).string()};
  if (fs::exists(folder / kNewEmbeddingsFile)) read_new_rows(folder / kNewEmbeddingsFile, adapter);
  adapter.base_record = read_base_record(folder);
  return adapter;
}

void write_peft_adapter(const fs::path& folder, const PeftAdapter& adapter) {
  NamedTensors new_rows;
  if (adapter.new_input_rows.defined()) new_rows["input_embeddings"] = adapter.new_input_rows;
  if (adapter.new_output_rows.defined()) new_rows["output_embeddings"] = adapter.new_output_rows;
  if (new_rows.empty()) {
    fs::remove(folder / kNewEmbeddingsFile);  // An earlier export to this folder may have left one.
  } else {
    write_safetensors(folder / kNewEmbeddingsFile, new_rows);
  }
  write_safetensors(folder / kAdapterWeightsFile, adapter.tensors, metadata_of(adapter.base_record));

  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  Json config = to_json(adapter.config);
  config.update({{"base_model_name_or_path", or_null(adapter.base_model)},
                 {"revision", or_null(adapter.base_revision)},
                 {"fan_in_fan_out", adapter.base_is_transposed},
                 {"inference_mode", true}});
  write_json(folder / kConfigFile, config);
}

}  // namespace graft::formats
