#include "frontends/torchtune/output_folder.h"

#include <charconv>

#include "base/error.h"
#include "base/log.h"
#include "frontends/torchtune/config/yaml.h"
#include "train/checkpoints.h"
#include "workflows/run/folder.h"

namespace graft::torchtune {
namespace {

constexpr const char* kSavedConfig = "torchtune_config.yaml";
constexpr std::string_view kSavedConfigHeading =
    "# The config of this folder's run, which tune writes at each start.\n";
// These two are in the state's folder.
constexpr const char* kRecordFile = "recipe.json";
constexpr const char* kUnfinishedEpoch = ".unfinished-epoch";

bool is_inside(const fs::path& path, const fs::path& folder) {
  const auto whole = [](const fs::path& each) { return fs::weakly_canonical(fs::absolute(each)); };
  return *whole(path).lexically_relative(whole(folder)).begin() != "..";
}

bool is_occupied(const fs::path& path) {
  const fs::file_status status = fs::symlink_status(path);
  return fs::exists(status) && !(fs::is_directory(status) && fs::is_empty(path));
}

std::set<int64_t> find_epochs(const Recipe& recipe) {
  std::set<int64_t> epochs;
  if (!fs::is_directory(recipe.epochs_dir)) return epochs;
  for (const auto& entry : fs::directory_iterator(recipe.epochs_dir)) {
    const std::string name = entry.path().filename();
    int64_t epoch = -1;
    std::from_chars(name.data() + name.rfind('_') + 1, name.data() + name.size(), epoch);
    if (epoch >= 0 && name == epoch_folder(recipe, epoch).filename() && is_occupied(entry.path())) epochs.insert(epoch);
  }
  return epochs;
}

// Renames an epoch's folder, so that no search for the newest epoch_N finds it.
void set_aside(const fs::path& folder) {
  fs::path aside = folder.parent_path() / ("superseded-" + folder.filename().string());
  while (fs::exists(fs::symlink_status(aside))) aside += "+";
  rename_durably(folder, aside);
  log::warn("{} is not of the run as it now goes on, and was renamed {}", folder.string(), aside.filename().string());
}

}  // namespace

fs::path epoch_folder(const Recipe& recipe, int64_t epoch) {
  return recipe.epochs_dir / fmt::format("epoch_{}", epoch);
}

fs::path state_folder(const Recipe& recipe) { return recipe.epochs_dir / "recipe_state"; }

OutputFolder::OutputFolder(const Recipe& recipe)
    : recipe_(recipe), epochs_found_(find_epochs(recipe)), resumes_(recipe.resume) {
  const std::string folder = recipe.epochs_dir;
  const fs::path state = state_folder(recipe);
  if (is_inside(recipe.epochs_dir, recipe.checkpoint_dir))
    throw InputError("output_dir: {} is inside checkpointer.checkpoint_dir; choose another", folder);
  for (const int64_t epoch : epochs_found_) {
    if (is_inside(recipe.checkpoint_dir, epoch_folder(recipe, epoch)))
      throw InputError("output_dir: {} holds the epoch that this run starts from; choose another", folder);
  }
  workflows::check_not_in_use(state);

  record_ = {{"config", recipe.given}};
  record_["config"].erase("resume_from_checkpoint");
  if (fs::exists(state / kRecordFile)) earlier_ = Json::parse(read_file(state / kRecordFile), nullptr, false);
  const bool has_state = !train::Checkpoints(state, 1).steps().empty();
  if (has_state || !epochs_found_.empty()) {
    const bool is_same_command = earlier_.contains("config") && earlier_["config"] == record_["config"];
    const bool is_restart = is_same_command && !epochs_found_.contains(recipe.epochs - 1);
    if (!recipe.resume && !is_restart) {
      throw InputError("output_dir: {} already holds {}; {}choose another folder", folder,
                       is_same_command ? "this run, finished" : "a run",
                       has_state && !is_same_command ? "continue it with resume_from_checkpoint=True, or " : "");
    }
    if (!has_state && !is_restart) {
      throw InputError(
          "resume_from_checkpoint: {} has no state of Graft's. A run saves none after its last epoch, and torchtune's "
          "recipe_state.pt can't be read; to go on from an epoch_N, make it the checkpointer.checkpoint_dir of a new "
          "run",
          state.string());
    }
    if (!recipe.resume) log::info("{} holds this same run, unfinished, so it goes on", folder);
    resumes_ = true;
  } else if (recipe.resume) {
    log::warn("resume_from_checkpoint: there is nothing to resume, so the run starts");
  }
  check_config_file();
}

void OutputFolder::check_config_file() const {
  const fs::path file = recipe_.output_dir / kSavedConfig;
  // Release 0.1 wrote no heading, but always a run.yaml with the state.
  if (!fs::exists(file) || read_file(file).starts_with(kSavedConfigHeading) ||
      fs::exists(state_folder(recipe_) / "run.yaml"))
    return;
  throw InputError("output_dir: the run would overwrite {}; rename that file, or choose another folder", file.string());
}

void OutputFolder::identify_run(Json run, std::optional<int64_t> epochs_done) {
  run.erase("plan");  // The memory plan depends on the free memory, and changes only rounding.
  record_["run"] = std::move(run);
  is_same_run_ = earlier_ == record_;
  epochs_done_ = epochs_done.value_or(0);
  if (!epochs_done && !epochs_found_.empty() && !is_same_run_) {
    throw InputError("output_dir: {} holds epochs of a run on another model or other data; choose another folder",
                     recipe_.epochs_dir.string());
  }
}

void OutputFolder::remove_unfinished_epoch() const { fs::remove_all(state_folder(recipe_) / kUnfinishedEpoch); }

void OutputFolder::open() const {
  for (const int64_t epoch : epochs_found_) {
    if (epoch >= epochs_done_ && !is_same_run_) set_aside(epoch_folder(recipe_, epoch));
  }
  write_json(state_folder(recipe_) / kRecordFile, record_);
  fs::create_directories(recipe_.output_dir);
  write_file(recipe_.output_dir / kSavedConfig, std::string(kSavedConfigHeading) + yaml_text(recipe_.given));
}

void OutputFolder::save(int64_t epoch, const std::function<void(const fs::path&)>& write) const {
  const fs::path unfinished = state_folder(recipe_) / kUnfinishedEpoch;
  const fs::path folder = epoch_folder(recipe_, epoch);
  fs::create_directory(unfinished);
  try {
    write(unfinished);
  } catch (const std::exception&) {
    std::error_code ignored;
    fs::remove_all(unfinished, ignored);
    throw;
  }
  if (is_occupied(folder)) set_aside(folder);  // Someone has put something there during the run.
  rename_durably(unfinished, folder);
}

}  // namespace graft::torchtune
