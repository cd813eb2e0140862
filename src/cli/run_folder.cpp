#include "cli/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <yaml-cpp/yaml.h>

#include <sstream>

#include "base/error.h"

namespace graft::cli {
namespace {

fs::path created(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw InputError("--output {}: can't be created: {}", folder.string(), error.message());
  return folder;
}

void copy_file(const fs::path& from, const fs::path& to) {
  if (!fs::exists(from)) return;
  write_file(to, MappedFile(from).bytes());
}

}  // namespace

bool was_trained_on_nf4(const fs::path& folder) {
  const fs::path path = folder / "run.yaml";
  if (!fs::exists(path)) return false;
  try {
    const auto method = YAML::Load(read_file(path))["method"].as<std::string>("");
    return method == "qlora" || method == "qdora";
  } catch (const YAML::Exception& error) {
    throw InputError("{}:{}: not valid YAML: {}", path.string(), error.mark.line + 1, error.msg);
  }
}

void check_output(const fs::path& folder, bool resume, bool has_checkpoints, bool continues_one) {
  if (fs::exists(folder) && !fs::is_directory(folder))
    throw InputError("--output {}: is a file, not a folder", folder.string());
  const auto has = [&](const char* name) { return fs::exists(folder / name); };
  // A run creates metrics.jsonl first. A run.yaml alone may be the user's --config.
  if (!resume && (has_checkpoints || has("metrics.jsonl"))) {
    throw InputError("--output {}: already holds a run; continue it with --resume, or choose another folder",
                     folder.string());
  }
  if (continues_one) return;
  for (const char* name : {"config.json", "adapter_config.json", "adapter_model.safetensors", "model.safetensors",
                           "tokenizer.json", "README.md"}) {
    if (has(name))
      throw InputError("--output {}: a run would overwrite its {}; choose another folder", folder.string(), name);
  }
}

RunFolder::RunFolder(const fs::path& folder) : folder_(folder), lock_(created(folder), O_RDONLY | O_DIRECTORY) {
  // Any other failure is a file system without locks.
  if (flock(lock_.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw InputError("--output {}: another run is using it", folder.string());
  }
}

void RunFolder::start_metrics_after(int64_t step) {
  const fs::path path = folder_ / "metrics.jsonl";
  std::istringstream lines(fs::exists(path) ? read_file(path) : "");
  std::string kept;
  for (std::string line; std::getline(lines, line);) {
    const Json entry = Json::parse(line, nullptr, /*allow_exceptions=*/false);  // The last may be half written.
    if (entry.contains("step") && entry["step"] <= step) kept += line + "\n";
  }
  write_file(path, kept);
  metrics_.emplace(path, O_WRONLY | O_APPEND);
}

void Companions::write(const fs::path& folder) const {
  for (const char* name :
       {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
        "merges.txt", "tokenizer.model", "chat_template.jinja", "chat_template.json"}) {
    cli::copy_file(text_folder / name, folder / name);
  }
  if (const fs::path more = "additional_chat_templates"; fs::is_directory(text_folder / more)) {
    fs::create_directories(folder / more);
    for (const auto& entry : fs::directory_iterator(text_folder / more))
      cli::copy_file(entry.path(), folder / more / entry.path().filename());
  }
  const fs::path generation_path = model_folder / "generation_config.json";
  Json generation = fs::exists(generation_path) ? read_json(generation_path) : Json::object();
  generation.erase("_from_model_config");  // With it, transformers may rebuild the file from config.json.
  if (!stop_tokens.empty())
    generation["eos_token_id"] = stop_tokens.size() == 1 ? Json(stop_tokens[0]) : Json(stop_tokens);
  write_json(folder / "generation_config.json", generation);
  write_file(folder / "README.md", model_card);
  write_file(folder / "run.yaml", run_yaml);
}

}  // namespace graft::cli
