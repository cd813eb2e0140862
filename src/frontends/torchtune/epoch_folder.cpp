#include "frontends/torchtune/epoch_folder.h"

#include <ranges>

#include "base/log.h"
#include "data/sources/sources.h"
#include "export/merged.h"
#include "export/narrowing.h"
#include "export/published_files.h"
#include "formats/model_weights.h"
#include "formats/torch_save.h"
#include "hub/copy.h"
#include "model/adapters/saving.h"
#include "text/own_files.h"
#include "train/loop.h"

namespace graft::torchtune {
namespace {

// Users publish epoch folders, so only these files of the base are copied, with its tokenizer and chat templates.
// clang-format off
constexpr std::string_view kBaseDocuments[] = {
    "generation_config.json", "original/tokenizer.model", "original/params.json", hub::kOriginFile, "README.md",
    "LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE", "NOTICE.md", "NOTICE.txt", "USE_POLICY.md"};
// clang-format on

std::map<std::string, std::string> read_known_files(const fs::path& base) {
  std::vector<fs::path> names(std::begin(kBaseDocuments), std::end(kBaseDocuments));
  names.insert(names.end(), std::begin(text::kTextFiles), std::end(text::kTextFiles));
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(base / "additional_chat_templates", absent)) {
    if (entry.path().extension() == ".jinja") names.push_back(entry.path().lexically_relative(base));
  }
  std::map<std::string, std::string> files;
  for (const fs::path& name : names) {
    if (!fs::is_regular_file(base / name, absent)) continue;
    if (text::is_own_file(base, base / name)) {
      files[name] = read_file(base / name);
    } else {
      log::warn("{}: is a link out of its folder, so it is not copied", (base / name).string());
    }
  }
  return files;
}

// torchtune's Llama rotates neighbouring values of a head, where Hugging Face pairs value i with i + half.
Tensor with_rotated_pairs_adjacent(const Tensor& rows, int64_t heads) {
  return rows.reshape({heads, 2, rows.size(0) / heads / 2, -1}).transpose(1, 2).reshape(rows.sizes());
}

// Returns the adapter's tensors under the names of torchtune's modules, and in their layout.
formats::NamedTensors as_torchtune(const formats::PeftAdapter& adapter, const Recipe& recipe, kernels::Heads heads) {
  const std::map<std::string, std::string> names = {
      {"q_proj", "attn.q_proj"}, {"k_proj", "attn.k_proj"}, {"v_proj", "attn.v_proj"}, {"o_proj", "attn.output_proj"},
      {"gate_proj", "mlp.w1"},   {"down_proj", "mlp.w2"},   {"up_proj", "mlp.w3"},     {"lm_head", "output"}};
  formats::NamedTensors tensors;
  for (const auto& [path, module] : formats::modules_of(adapter)) {
    const std::string leaf = path.substr(path.rfind('.') + 1);
    const size_t layer = path.find("layers.");  // "model.layers.3.mlp.up_proj"
    const std::string name =
        (layer == std::string::npos ? "" : path.substr(layer, path.find('.', layer + 7) + 1 - layer)) + names.at(leaf);
    const auto outputs = [&](const Tensor& rows) {
      if (recipe.family != Family::kLlama || (leaf != "q_proj" && leaf != "k_proj")) return rows;
      return with_rotated_pairs_adjacent(rows, leaf == "q_proj" ? heads.query : heads.key_value);
    };
    tensors[name + ".lora_a.weight"] = module.a;
    tensors[name + ".lora_b.weight"] = outputs(module.b);
    if (module.magnitude.defined()) tensors[name + ".magnitude"] = outputs(module.magnitude);
  }
  return tensors;
}

}  // namespace

EpochWriter::EpochWriter(const Recipe& recipe)
    : recipe_(recipe),
      type_(recipe.fp32 ? at::kFloat : at::kBFloat16),
      base_config_(read_json(recipe.checkpoint_dir / "config.json")),
      file_of_tensor_(formats::find_model_weights(recipe.checkpoint_dir).file_of_tensor),
      base_files_(read_known_files(recipe.checkpoint_dir)) {}

int64_t EpochWriter::bytes(int64_t model_parameters, int64_t adapter_parameters) const {
  constexpr int64_t kAdapterCopies = 2;  // PEFT's and torchtune's.
  int64_t total = adapter_parameters * kAdapterCopies * static_cast<int64_t>(sizeof(float));
  if (!recipe_.adapter_only) total += model_parameters * static_cast<int64_t>(at::elementSize(type_));
  for (const std::string& contents : std::views::values(base_files_)) total += std::ssize(contents);
  return total;
}

// Splits the tensors over files as the base does, and writes an index even for one file. With an empty `folder`, this
// rank only takes part in gathering the tensors.
void EpochWriter::write_shards(const std::vector<formats::PlannedTensor>& tensors, const fs::path& folder) const {
  std::map<std::string, std::vector<formats::PlannedTensor>> shards;
  for (const formats::PlannedTensor& tensor : tensors) {
    const auto file =
        file_of_tensor_.contains(tensor.name) ? file_of_tensor_.find(tensor.name) : file_of_tensor_.begin();
    shards[file == file_of_tensor_.end() ? "" : file->second].push_back(
        {tensor.name, tensor.shape, type_, [&] { return exporting::narrowed(tensor.compute(), type_, tensor.name); }});
  }
  std::map<std::string, std::string> new_files;
  int64_t total_bytes = 0;
  int number = 0;
  for (const std::vector<formats::PlannedTensor>& shard : std::views::values(shards)) {
    const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", ++number, shards.size());
    for (const formats::PlannedTensor& tensor : shard) {
      new_files[tensor.name] = name;
      total_bytes += tensor.bytes();
    }
    train::write_together(folder, name, shard);
  }
  if (folder.empty()) return;
  write_json(folder / "model.safetensors.index.json",
             {{"metadata", {{"total_size", total_bytes}}}, {"weight_map", new_files}});
}

void EpochWriter::write_adapter(formats::PeftAdapter adapter, const workflows::ModelToTrain& model,
                                const fs::path& folder) const {
  const formats::NamedTensors tensors = model::adapter_tensors(model.decoder, model.adapter);
  if (folder.empty()) return;
  for (const auto& [name, tensor] : tensors)
    adapter.tensors[name] = exporting::narrowed(tensor.detach(), at::kFloat, name);
  if (const auto origin = base_files_.find(hub::kOriginFile); origin != base_files_.end()) {
    const Settings settings(parse_json(origin->second, origin->first), origin->first);
    adapter.base_model = settings.get("repo_id", adapter.base_model);
  }
  // transformers applies an adapter that it finds beside a model's weights, and these weights have it merged in.
  const fs::path peft_folder = recipe_.adapter_only ? folder : folder / formats::kAdapterSubfolder;
  fs::create_directory(peft_folder);
  formats::write_peft_adapter(peft_folder, adapter);
  exporting::hide_home_folders(peft_folder);
  formats::torch_save(folder / "adapter_model.pt",
                      as_torchtune(adapter, recipe_, model.decoder.config.attention.heads));
}

void EpochWriter::write(const fs::path& folder, const workflows::ModelToTrain& model,
                        const train::Trainer& trainer) const {
  const at::NoGradGuard no_grad;
  if (!model.peft) write_shards(trainer.parameters().by_name(trainer.parameters().weights()), folder);
  Json config = base_config_;
  if (model.peft) write_adapter(*model.peft, model, folder);
  if (model.peft && !recipe_.adapter_only) {
    const model::MergedModel merged = model::merge(model.decoder, model.adapter);
    std::vector<formats::PlannedTensor> tensors;
    tensors.reserve(merged.tensors.size());
    for (const auto& [name, shape, compute] : merged.tensors) tensors.push_back({name, shape, at::kFloat, compute});
    write_shards(tensors, folder);
    config = merged.config.json;
  }
  if (folder.empty()) return;

  write_json(folder / "config.json", exporting::config_for(config, type_));
  for (const auto& [name, contents] : base_files_) {
    fs::create_directories((folder / name).parent_path());
    write_file(folder / name, contents);
  }
  exporting::hide_home_folders(folder);
}

void report_epoch(const fs::path& folder) {
  for (const fs::path& file : data::files_under(folder)) {
    if (file.extension() != ".safetensors" && file.extension() != ".pt") continue;
    log::info("{} checkpoint of size {:.2f} GiB saved to {}", file.stem() == "adapter_model" ? "Adapter" : "Model",
              static_cast<double>(fs::file_size(file)) / (1 << 30), file.string());
  }
}

}  // namespace graft::torchtune
