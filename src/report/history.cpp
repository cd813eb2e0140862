#include "report/history.h"

#include <yaml-cpp/yaml.h>

#include <set>
#include <sstream>

#include "base/error.h"
#include "base/home_paths.h"
#include "base/spelling.h"

namespace graft::report {
namespace {

void read_settings(const fs::path& path, History& history) {
  try {
    const YAML::Node root = YAML::Load(read_file(path));
    if (!root.IsMap() && !root.IsNull())
      throw InputError("{}: must hold lines of the form `key: value`", path.string());
    for (const auto& entry : root) {
      if (entry.second.IsNull() || entry.first.Scalar() == "format_version") continue;
      const std::string value = entry.second.IsScalar() ? entry.second.Scalar() : YAML::Dump(entry.second);
      history.settings.emplace_back(entry.first.Scalar(), without_home_folders(value));
    }
  } catch (const YAML::Exception& error) {
    throw InputError("{}:{}: not valid YAML: {}", path.string(), error.mark.line + 1, error.msg);
  }
}

void add_metrics(const fs::path& path, History& history) {
  std::istringstream lines(read_file(path));
  int64_t number = 0;
  for (std::string text; std::getline(lines, text);) {
    ++number;
    if (text.find_first_not_of(" \r") == std::string::npos) continue;
    const Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (line.is_discarded() && lines.eof()) break;  // The last line is still being written, or was truncated.
    if (!line.contains("step") || !line["step"].is_number_unsigned())
      throw InputError("{}:{}: must be a JSON object with a whole number as its `step`", path.string(), number);
    for (const Curve& curve : curves_for(line)) {
      if (std::ranges::count(history.curves, curve.key, &Curve::key) == 0) history.curves.push_back(curve);
      if (const std::optional<double> value = curve.value_in(line))
        history.values[curve.key].push_back({line["step"].get<double>(), *value});
    }
    history.skipped_steps += line.contains("skipped") ? 1 : 0;
    history.tokens += Curve{.key = "tokens"}.value_in(line).value_or(0);
    history.seconds += Curve{.key = "seconds"}.value_in(line).value_or(0);
  }
}

RewardedGroup group_of(const Json& line) {
  const Json& prompt = line.at("prompt");
  const Json& question = prompt.is_array() && !prompt.empty() ? prompt.back().at("content") : prompt;
  RewardedGroup group{line.at("step"), question.is_string() ? question.get<std::string>() : ""};
  for (const Json& each : line.at("completions")) {
    group.completions.push_back(
        {each.at("text").get<std::string>() + (each.at("truncated").get<bool>() ? "…" : ""),
         each.at("reward").is_null() ? std::nullopt : std::optional(each["reward"].get<double>())});
  }
  return group;
}

void add_groups(const fs::path& path, History& history) {
  const std::string text = read_file(path);
  std::istringstream whole_lines(text.substr(0, text.rfind('\n') + 1));
  std::vector<std::string> lines;
  for (std::string line; std::getline(whole_lines, line);) lines.push_back(std::move(line));
  if (lines.empty()) return;
  for (const size_t index : std::set<size_t>{0, lines.size() / 2, lines.size() - 1}) {
    try {
      history.groups.push_back(group_of(Json::parse(lines[index])));
    } catch (const Json::exception&) {
      throw InputError("{}:{}: is not a step's completions; remove the line", path.string(), index + 1);
    }
  }
}

}  // namespace

History History::read_metrics(const fs::path& folder) {
  if (!fs::is_regular_file(folder / "metrics.jsonl"))
    throw InputError("{}: has no metrics.jsonl; name the folder that was a run's {}", folder.string(), spell("output"));
  History history{.name = without_home_folders(folder.string())};
  add_metrics(folder / "metrics.jsonl", history);
  return history;
}

History History::read(const fs::path& folder) {
  History history = read_metrics(folder);
  if (fs::exists(folder / "run.yaml")) read_settings(folder / "run.yaml", history);
  if (fs::exists(folder / kCompletionsFile)) add_groups(folder / kCompletionsFile, history);
  return history;
}

}  // namespace graft::report
