#include "workflows/run/folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <charconv>
#include <csignal>
#include <sstream>

#include "base/checksum.h"
#include "base/error.h"
#include "base/log.h"
#include "base/process.h"
#include "base/spelling.h"
#include "options/yaml_checksum.h"
#include "report/history.h"
#include "text/own_files.h"
#include "train/checkpoints.h"
#include "workflows/run/card_results.h"

namespace graft::workflows {
namespace {

fs::path created(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw InputError("{}: can't be created: {}", spell("output", folder.string()), error.message());
  return folder;
}

[[noreturn]] void refuse_used_folder(const fs::path& folder) {
  throw InputError("{}: another run is using it", spell("output", folder.string()));
}

// Whether this is an AtomicFile's temporary name, ".NAME.PID.partial", and its process is gone.
bool is_abandoned(const fs::path& name) {
  const std::string number = name.stem().extension().string();
  if (!name.string().starts_with('.') || name.extension() != ".partial" || number.empty()) return false;
  pid_t writer = 0;
  std::from_chars(number.data() + 1, number.data() + number.size(), writer);
  return writer > 0 && kill(writer, 0) != 0 && errno == ESRCH;
}

// A dangling symbolic link also takes up its name.
bool is_taken(const fs::path& path) { return fs::exists(fs::symlink_status(path)); }

bool holds_bytes(const fs::path& path, const std::string& bytes) {
  return fs::is_regular_file(path) && fs::file_size(path) == bytes.size() && read_file(path) == bytes;
}

[[noreturn]] void refuse_to_overwrite(const fs::path& folder, const fs::path& name) {
  throw InputError("{}: a run would overwrite its {}; choose another folder, or rename that file",
                   spell("output", folder.string()), name.string());
}

}  // namespace

void check_no_foreign_run(const fs::path& folder) {
  const auto refuse = [&](const fs::path& path) {
    throw InputError("{}: its {} was not written by Graft, which can't continue it; choose another folder",
                     spell("output", folder.string()), path.filename().string());
  };
  const train::Checkpoints checkpoints(folder, 1);
  const std::vector<int64_t> steps = checkpoints.steps();
  for (const int64_t step : steps) {
    if (!checkpoints.is_ours(step)) refuse(checkpoints.folder_of(step));
  }
  // Graft opens its event file before it writes a line of metrics.
  const fs::path metrics = folder / "metrics.jsonl";
  if (steps.empty() && fs::exists(metrics) && !fs::is_empty(metrics) && !report::has_event_file(folder))
    refuse(metrics);
}

void check_output(const fs::path& folder, bool resume, bool has_checkpoints, bool continues_one) {
  if (fs::exists(folder) && !fs::is_directory(folder))
    throw InputError("{}: is a file, not a folder", spell("output", folder.string()));
  const auto has = [&](const char* name) { return fs::exists(folder / name); };
  // A run creates metrics.jsonl first.
  if (!resume && (has_checkpoints || has("metrics.jsonl"))) {
    throw InputError("{}: already holds a run; continue it with {}, or choose another folder",
                     spell("output", folder.string()), spell("resume"));
  }
  if (continues_one) return;
  for (const char* name : {"config.json", "adapter_config.json", "adapter_model.safetensors", "model.safetensors",
                           "tokenizer.json", "README.md"}) {
    if (has(name)) refuse_to_overwrite(folder, name);
  }
}

void check_files_are_free(const fs::path& folder, const Files& files, bool resume) {
  const bool started_before = resume && fs::exists(folder / "metrics.jsonl");
  for (const auto& [name, bytes] : files) {
    if (started_before && name == "run.yaml") continue;
    if (is_taken(folder / name) && !holds_bytes(folder / name, bytes)) refuse_to_overwrite(folder, name);
  }
  if (!started_before && is_taken(folder / report::kCompletionsFile))
    refuse_to_overwrite(folder, report::kCompletionsFile);
  for (const std::string_view name : text::kTextFiles) {
    if (files.contains(name) || !is_taken(folder / name)) continue;
    throw InputError(
        "{}: its {} would be loaded with the result, which isn't trained with it; choose another folder, or rename "
        "that file",
        spell("output", folder.string()), name);
  }
}

void check_not_in_use(const fs::path& folder) {
  const Descriptor opened(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (opened && flock(opened.number(), LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK) refuse_used_folder(folder);
}

RunFolder::RunFolder(const fs::path& folder, Json written_before)
    : folder_(folder), written_before_(std::move(written_before)), lock_(created(folder), O_RDONLY | O_DIRECTORY) {
  if (!lock_.try_lock()) refuse_used_folder(folder);
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (is_abandoned(entry.path().filename())) fs::remove(entry.path());
  }
}

bool RunFolder::would_lose_an_edit(const fs::path& name, const std::string& bytes) const {
  const fs::path path = folder_ / name;
  if (!fs::exists(path) || holds_bytes(path, bytes)) return false;
  if (name == "run.yaml" && matches_its_checksum(read_file(path))) return false;
  if (name == "README.md" && is_unedited_card(read_file(path))) return false;
  return !written_before_.contains(name.string()) || written_before_[name.string()] != file_checksum(path);
}

void RunFolder::write_unless_edited(const fs::path& name, const std::string& bytes) const {
  const fs::path path = folder_ / name;
  if (would_lose_an_edit(name, bytes))
    return log::info("{} has been edited, so it stays; the newest checkpoint has the run's own", path.string());
  fs::create_directories(path.parent_path());
  write_file(path, bytes);
}

void RunFolder::replace(const fs::path& name, const std::string& bytes) const {
  const fs::path path = folder_ / name;
  if (would_lose_an_edit(name, bytes)) {
    fs::path copy = path.string() + ".edited";
    while (is_taken(copy)) copy += "+";
    write_file(copy, read_file(path));
    log::info("{} had changed since the checkpoint; that version is now {}", path.string(), copy.filename().string());
  }
  write_file(path, bytes);
}

void RunFolder::start_metrics_after(int64_t step, bool validates_again) {
  const auto drop_later_lines = [&](const fs::path& file) {
    std::istringstream lines(fs::exists(file) ? read_file(file) : "");
    std::string kept;
    for (std::string line; std::getline(lines, line);) {
      const Json entry = Json::parse(line, nullptr, /*allow_exceptions=*/false);  // The last may be half written.
      if (!entry.contains("step") || entry["step"] > step || entry.contains("test_loss")) continue;
      if (!(validates_again && entry["step"] == step && entry.contains("eval_loss"))) kept += line + "\n";
    }
    write_file(file, kept);
  };
  const fs::path path = folder_ / "metrics.jsonl";
  // Only a folder that holds a run can have completions of its own.
  if (fs::exists(path) && fs::exists(folder_ / report::kCompletionsFile))
    drop_later_lines(folder_ / report::kCompletionsFile);
  drop_later_lines(path);
  metrics_.emplace(path, O_WRONLY | O_APPEND);
  events_.emplace(folder_, step == 0 ? 0 : step + 1);
}

void RunFolder::record(const Json& line) {
  metrics_->write(line.dump() + "\n");
  events_->record(line);
}

void RunFolder::record_completions(const Json& line) const {
  File(folder_ / report::kCompletionsFile, O_WRONLY | O_CREAT | O_APPEND).write(line.dump() + "\n");
}

void RunFolder::sync_metrics() {
  metrics_->sync();
  events_->sync();
}

}  // namespace graft::workflows
