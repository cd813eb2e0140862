#include "frontends/torchtune/config/unused_keys.h"

namespace graft::torchtune {
namespace {

constexpr const char* kHidden = "<hidden>";

// The dotted paths that the keys other than `unread_keys` refer to, directly or through variables.
std::set<std::string> paths_in_use(const Json& config, const std::vector<std::string>& unread_keys) {
  const std::set<std::string> unread(unread_keys.begin(), unread_keys.end());
  std::vector<std::string> read_keys;
  for (const auto& entry : config.items()) {
    if (!unread.contains(entry.key())) read_keys.push_back(entry.key());
  }
  return references_of(config, read_keys);
}

bool has_path_under(const std::set<std::string>& paths, const std::string& parent) {
  const auto next = paths.lower_bound(parent + ".");
  return next != paths.end() && next->starts_with(parent + ".");
}

// Whether a value is only text, such as a run's name or its description. A real setting is a number, a switch or a
// component.
bool is_note(const Json& value) {
  if (!value.is_structured()) return value.is_string() || value.is_null();
  return !value.contains(kComponent) && std::ranges::all_of(value, is_note);
}

std::string likely_meaning(const Section& root, const Json& config, const std::string& key) {
  for (const auto& [name, section] : config.items()) {
    if (section.is_object() && section.contains(kComponent) && section.contains(key) && name != "metric_logger")
      return fmt::format("; did you mean {}.{}?", name, key);
  }
  return root.near_miss(key);
}

void hide_unless_used(Json& value, const std::string& path, const std::set<std::string>& used) {
  if (used.contains(path)) return;
  if (!value.is_structured() || !has_path_under(used, path)) {
    value = kHidden;
    return;
  }
  for (const auto& [key, member] : value.items()) hide_unless_used(member, fmt::format("{}.{}", path, key), used);
}

}  // namespace

void refuse_unused_keys(const Section& root, const Json& config, const YamlMapping& file) {
  const std::vector<std::string> unread = root.unread();
  const std::set<std::string> used = paths_in_use(config, unread);
  const std::string file_text = file.values.dump();
  for (const std::string& key : unread) {
    if (used.contains(key) || has_path_under(used, key)) continue;
    const std::string advice = likely_meaning(root, config, key);
    if (file.values.contains(key) && file.values[key] == config[key]) {
      // An override may have replaced the one place where the file used its variable.
      const bool is_variable =
          file.aliased_keys.contains(key) || std::ranges::any_of(std::string_view("}.["), [&](char end) {
            return file_text.find("${" + key + end) != std::string::npos;
          });
      if (is_variable || (is_note(config[key]) && advice.empty())) continue;
    }
    throw InputError("{} is not a key of the recipe, and nothing in the config refers to it{}", key,
                     advice.empty() ? "; leave it out" : advice);
  }
}

Json without_secrets(Json config, const Json& logger, const std::vector<std::string>& unread_keys) {
  Json& shown = config["metric_logger"];
  if (!shown.is_object()) shown = logger;  // It was a reference to a whole section.
  for (const auto& [key, value] : shown.items()) {
    if (!is_plain_logger_key(key) && !value.is_null()) value = kHidden;
  }
  if (unread_keys.empty()) return config;
  const std::set<std::string> used = paths_in_use(config, unread_keys);
  for (const std::string& key : unread_keys) {
    if (used.contains(key) || has_path_under(used, key)) {
      hide_unless_used(config[key], key, used);
    } else {
      config.erase(key);
    }
  }
  return config;
}

bool is_plain_logger_key(std::string_view key) {
  // clang-format off
  constexpr std::string_view kPlainKeys[] = {
      kComponent, "log_dir", "filename", "organize_logs", "project", "entity", "workspace", "group", "job_type", "name",
      "experiment_name", "run_name", "tags", "mode", "online"};
  // clang-format on
  return std::ranges::find(kPlainKeys, key) != std::end(kPlainKeys);
}

}  // namespace graft::torchtune
