#include "workflows/run/resuming.h"

#include <fmt/ranges.h>

#include "base/error.h"
#include "base/plural.h"
#include "base/spelling.h"

namespace graft::workflows {

Json identify_run(std::string_view command, const Options& options, const Json& fingerprints, int64_t steps) {
  Json settings = Json::object();
  for (const Option& option : options) {
    if (option.affects_result) settings[option.name] = option.value();
  }
  return {{"command", command}, {"settings", settings}, {"fingerprints", fingerprints}, {"steps", steps}};
}

const Json& earlier_settings(std::string_view command, const train::Checkpoint& checkpoint) {
  const Json& run = checkpoint.state.at("run");
  if (const std::string other = run.at("command"); other != command) {
    throw InputError("{} is of `graft {}`; resume it with that, or give it as {} of a new run",
                     checkpoint.folder.string(), other, spell("model"));
  }
  return run.at("settings");
}

void check_same_run(const Json& run, const train::Checkpoint& checkpoint, const Wording& wording) {
  const Json& before = checkpoint.state.at("run");
  std::vector<std::string> changes;
  size_t changed_data = 0;
  const auto shown = [](const Json& value) { return value.is_null() ? "unset" : value.dump(); };
  Json old_settings = before.at("settings");
  // An option that is newer than the checkpoint counts as having been unset.
  for (const auto& [name, value] : run.at("settings").items()) old_settings.emplace(name, Json());
  for (const auto& [name, old_value] : old_settings.items()) {
    const Json value = run["settings"].value(name, Json());
    if (value != old_value)
      changes.push_back(fmt::format("{} was {} and is {}", spell(name), shown(old_value), shown(value)));
  }
  for (const auto& [name, fingerprint] : before.at("fingerprints").items()) {
    if (run["fingerprints"].value(name, Json()) == fingerprint) continue;
    changes.push_back(fmt::format("the {} has changed", name));
    if (name.ends_with(" data")) ++changed_data;
  }
  const bool trained_whole_model = before["settings"].value("method", "full") == "full";
  const std::string folder = checkpoint.folder.string();
  const std::string from_its_weights = wording.new_run_advice.value_or(
      fmt::format("start a new run from its weights with `{}` and another {}",
                  trained_whole_model ? spell("model", folder) : spell("init-adapter", folder), spell("output")));
  if (!changes.empty() && changes.size() == changed_data) {
    throw InputError(
        "{} is of a different run: {}. Its rows, their options, or the way that this version of Graft reads them "
        "differ, so the data now tokenises differently. To go on, {}",
        checkpoint.folder.string(), fmt::join(changes, "; "), from_its_weights);
  }
  if (!changes.empty()) {
    const std::string saved_settings = wording.saved_settings.value_or(
        fmt::format("`{}`", spell("config", (checkpoint.folder / "run.yaml").string())));
    throw InputError("{} is of a different run: {}. Resume with {}, or {}", checkpoint.folder.string(),
                     fmt::join(changes, "; "), saved_settings, from_its_weights);
  }
  const int64_t steps = run["steps"];
  if (steps < checkpoint.step)
    throw InputError("{} is already past the run's {}", checkpoint.folder.string(), counted(steps, "step"));
}

}  // namespace graft::workflows
