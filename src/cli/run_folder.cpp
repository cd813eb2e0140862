#include "cli/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <charconv>
#include <csignal>
#include <sstream>

#include "base/error.h"
#include "base/process.h"
#include "text/text_files.h"

namespace graft::cli {
namespace {

fs::path created(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw InputError("--output {}: can't be created: {}", folder.string(), error.message());
  return folder;
}

[[noreturn]] void refuse_used_folder(const fs::path& folder) {
  throw InputError("--output {}: another run is using it", folder.string());
}

// An AtomicFile's, ".NAME.PID.partial", whose process is gone.
bool is_abandoned(const fs::path& name) {
  const std::string number = name.stem().extension().string();
  if (!name.string().starts_with('.') || name.extension() != ".partial" || number.empty()) return false;
  pid_t writer = 0;
  std::from_chars(number.data() + 1, number.data() + number.size(), writer);
  return writer > 0 && kill(writer, 0) != 0 && errno == ESRCH;
}

}  // namespace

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

void check_not_in_use(const fs::path& folder) {
  const Descriptor opened(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (opened && flock(opened.number(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK) refuse_used_folder(folder);
}

RunFolder::RunFolder(const fs::path& folder) : folder_(folder), lock_(created(folder), O_RDONLY | O_DIRECTORY) {
  if (!lock_.try_lock()) refuse_used_folder(folder);
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (is_abandoned(entry.path().filename())) fs::remove(entry.path());
  }
}

void RunFolder::start_metrics_after(int64_t step) {
  const fs::path path = folder_ / "metrics.jsonl";
  std::istringstream lines(fs::exists(path) ? read_file(path) : "");
  std::string kept;
  for (std::string line; std::getline(lines, line);) {
    const Json entry = Json::parse(line, nullptr, /*allow_exceptions=*/false);  // The last may be half written.
    if (entry.contains("step") && entry["step"] <= step && !entry.contains("test_loss")) kept += line + "\n";
  }
  write_file(path, kept);
  metrics_.emplace(path, O_WRONLY | O_APPEND);
  events_.emplace(folder_, step + 1);
}

void RunFolder::record(const Json& line) {
  metrics_->write(line.dump() + "\n");
  events_->record(line);
}

void RunFolder::sync_metrics() {
  metrics_->sync();
  events_->sync();
}

void write_generation_config(const fs::path& model_folder, const std::vector<int32_t>& stops, const fs::path& folder) {
  const fs::path generation_path = model_folder / "generation_config.json";
  Json generation = fs::exists(generation_path) ? read_json(generation_path) : Json::object();
  generation.erase("_from_model_config");  // With it, transformers may rebuild the file from config.json.
  if (!stops.empty()) generation["eos_token_id"] = stops.size() == 1 ? Json(stops[0]) : Json(stops);
  write_json(folder / "generation_config.json", generation);
}

void Companions::write(const fs::path& folder, int64_t vocabulary) const {
  text::copy_text_files(text_folder, folder);
  write_generation_config(model_folder, stop_tokens, folder);
  write_json(folder / "added_tokens_info.json",
             {{"num_new_tokens", vocabulary - base_vocabulary}, {"new_embedding_size", vocabulary}});
  write_file(folder / "README.md", model_card);
  write_file(folder / "run.yaml", run_yaml);
}

}  // namespace graft::cli
