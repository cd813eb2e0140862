#include "options/option_file.h"

#include <yaml-cpp/yaml.h>

#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "options/suggestion.h"
#include "options/yaml_checksum.h"
#include "options/yaml_file.h"

namespace graft {
namespace {

constexpr int kRunFormat = 1;  // The version of run.yaml and the files beside it: see docs/compatibility.md.

std::string replaced(std::string text, char from, char to) {
  std::ranges::replace(text, from, to);
  return text;
}

// A run.yaml names the copy of the chat template in the run's folder. When that folder has moved, so has the copy.
std::string template_of_run(const std::string& named, const YAML::Node& run_yaml, const fs::path& run_folder) {
  const fs::path copy = fs::absolute(run_folder / kTemplateFile).lexically_normal();
  const fs::path path = named;
  if (!path.is_absolute() || path == copy || !fs::exists(copy)) return named;
  // Another run may have taken the old place, so a file that is still there proves nothing.
  const fs::path output = (fs::path(run_yaml["output"].as<std::string>("")) / "").lexically_normal().parent_path();
  if (path.filename() == kTemplateFile && path.parent_path().filename() == output.filename()) return copy;
  if (fs::exists(path)) return named;
  log::info("{} is gone, so the chat template is the run's copy, {}", named, copy.string());
  return copy;
}

}  // namespace

void read_option_file(const Options& options, const std::string& path, const std::vector<std::string>& cancelled_keys) {
  const std::string text = read_yaml_file(path);
  YAML::Node root;
  try {
    root = YAML::Load(text);
  } catch (const YAML::Exception& error) {
    throw InputError("{}:{}: not valid YAML: {}{}", path, error.mark.line + 1, error.msg, syntax_hint(text));
  }
  if (!root.IsMap() && !root.IsNull())
    throw InputError("{}: must hold lines of the form `key: value`{}", path, syntax_hint(text));
  std::vector<std::string> seen;
  for (const auto& entry : root) {
    const std::string key = replaced(entry.first.Scalar(), '-', '_');
    const std::string place = fmt::format("{}:{}: {}", path, entry.first.Mark().line + 1, entry.first.Scalar());
    if (key == "format_version") {
      if (entry.second.as<int>(0) == kRunFormat) continue;
      throw InputError("{} is not {}, so the file is from a newer Graft; use that", place, kRunFormat);
    }
    const auto option = std::ranges::find_if(options, [&](const Option& each) {
      return each.key() == key || std::ranges::find(each.aliases, replaced(key, '_', '-')) != each.aliases.end();
    });
    if (option == options.end()) {
      std::vector<std::string> keys(options.size());
      std::ranges::transform(options, keys.begin(), &Option::key);
      throw InputError("{} is not an option{}", place, option_suggestion(key, keys));
    }
    if (std::ranges::find(seen, option->name) != seen.end()) throw InputError("{} is set twice", place);
    seen.push_back(option->name);
    if (entry.second.IsNull()) continue;
    std::vector<std::string> words;
    const auto add = [&](const YAML::Node& node) {
      if (!node.IsScalar()) throw InputError("{}: must be a value or a list of values", place);
      words.push_back(node.Scalar());
    };
    if (entry.second.IsSequence()) {
      for (const auto& item : entry.second) add(item);
    } else {
      add(entry.second);
    }
    const auto is_cancelled = [&](const std::string& name) { return std::ranges::count(cancelled_keys, name) > 0; };
    if (is_cancelled(option->name) || is_cancelled(fmt::format("{}={}", option->name, entry.second.Scalar()))) continue;
    if (key == "chat_template" && words.size() == 1 && std::as_const(root)["format_version"])
      words[0] = template_of_run(words[0], root, fs::path(path).parent_path());
    option->set(words, place);
  }
}

std::string to_yaml(const Options& options, const Json& instead) {
  std::string text = fmt::format("format_version: {}\n", kRunFormat);
  // JSON's values are YAML's too, and its quoting keeps a user's text from being read as anything else.
  for (const Option& option : options) {
    const Json value = instead.contains(option.name) ? instead[option.name] : option.value();
    text += fmt::format("{}: {}\n", option.key(), value.dump());
  }
  return with_checksum(text);
}

}  // namespace graft
