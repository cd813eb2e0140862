#include "cli/resuming.h"

#include <fmt/ranges.h>

#include "base/checksum.h"
#include "base/log.h"

namespace graft::cli {

std::string data_fingerprint(std::span<const data::Example> examples) {
  uint64_t hash = 0;
  for (const data::Example& example : examples) {
    for (const auto* values : {&example.ids, &example.labels}) {
      hash = checksum({reinterpret_cast<const char*>(values->data()), values->size() * sizeof(int32_t)}, hash);
    }
  }
  return fmt::format("{:016x}", hash);
}

Json describe_run(TrainOptions& options, const RunIdentity& identity, const train::MemoryPlan& plan) {
  Json settings = Json::object();
  for (const Option& option : options.of_run()) {
    if (option.affects_result) settings[option.name] = option.value();
  }
  return {{"settings", settings},
          {"fingerprints",
           {{"model", identity.model},
            {"starting adapter", identity.starting_adapter},
            {"training data", identity.data},
            {"validation data", identity.validation}}},
          {"steps", identity.steps},
          {"plan", {{"micro_batch_tokens", plan.micro_batch_tokens}, {"recomputed_blocks", plan.recomputed_blocks}}}};
}

void inherit_choices(TrainOptions& options, const train::Checkpoint& checkpoint) {
  const Json& settings = checkpoint.state.at("run").at("settings");
  if (options.compute.precision == "auto") options.compute.precision = settings.at("precision");
  if (!options.warmup_steps) options.warmup_steps = settings.at("warmup-steps");
  if (!options.decay_steps && options.schedule == "wsd" && !settings.at("decay-steps").is_null())
    options.decay_steps = settings.at("decay-steps");
}

train::FixedChoices inherited_plan(const TrainOptions& options, const std::optional<train::Checkpoint>& checkpoint) {
  if (!checkpoint) return {options.micro_batch_tokens, options.recompute_blocks};
  const Json& plan = checkpoint->state.at("run").at("plan");
  return {options.micro_batch_tokens.value_or(plan.at("micro_batch_tokens").get<int64_t>()),
          options.recompute_blocks.value_or(plan.at("recomputed_blocks").get<int64_t>())};
}

void check_same_run(const Json& run, const train::Checkpoint& checkpoint) {
  const Json& before = checkpoint.state.at("run");
  std::vector<std::string> changes;
  const auto shown = [](const Json& value) { return value.is_null() ? "unset" : value.dump(); };
  for (const auto& [name, old_value] : before.at("settings").items()) {
    const Json value = run["settings"].value(name, Json());
    if (value != old_value)
      changes.push_back(fmt::format("--{} was {} and is {}", name, shown(old_value), shown(value)));
  }
  for (const auto& [name, fingerprint] : before.at("fingerprints").items()) {
    if (run["fingerprints"].value(name, Json()) != fingerprint)
      changes.push_back(fmt::format("the {} has changed", name));
  }
  if (!changes.empty()) {
    throw InputError(
        "{} is of a different run: {}. Resume with `--config {}`, or start a new run from its weights with {}",
        checkpoint.folder.string(), fmt::join(changes, "; "), (checkpoint.folder / "run.yaml").string(),
        before["settings"]["method"] == "full" ? "--model" : "--init-adapter");
  }
  const int64_t steps = run["steps"];
  if (steps < checkpoint.step)
    throw InputError("{} is already past the run's {} steps", checkpoint.folder.string(), steps);
  if (steps != before.at("steps")) {
    log::warn("the run had {} steps and now has {}; from here the learning rate follows the new length",
              before["steps"].dump(), steps);
  }
}

}  // namespace graft::cli
