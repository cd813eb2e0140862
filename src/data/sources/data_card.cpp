#include "data/sources/data_card.h"

#include <fmt/ranges.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/files.h"
#include "data/sources/data_files.h"
#include "hub/selection.h"

namespace graft::data {
namespace {

constexpr size_t kMostCardPatterns = 10'000;  // YAML's aliases let a short card list very many.
constexpr size_t kLongestCardWord = 4096;     // They also let it repeat a very long one.

std::string word_of(const YAML::Node& node, const std::optional<std::string>& otherwise = {}) {
  std::string word = otherwise ? node.as<std::string>(*otherwise) : node.as<std::string>();
  if (word.size() > kLongestCardWord) throw YAML::Exception(node.Mark(), "a name or a path is too long");
  return word;
}

// A lone value stands for a list of one.
std::vector<YAML::Node> entries_of(const YAML::Node& node) {
  if (!node || node.IsNull()) return {};
  if (!node.IsSequence()) return {node};
  if (node.size() > kMostCardPatterns) throw YAML::Exception(node.Mark(), "it lists too many paths");
  return {node.begin(), node.end()};
}

std::vector<YAML::Node> card_configs(std::string_view card) {
  card = without_bom(card);
  card = card.substr(0, card.find("\n---"));
  if (!card.starts_with("---") || card.find("configs") == std::string_view::npos) return {};
  const YAML::Node front = YAML::Load(std::string(card));
  return front.IsMap() ? entries_of(front["configs"]) : std::vector<YAML::Node>();
}

YAML::Node default_config(const std::vector<YAML::Node>& configs, std::string_view place) {
  std::vector<std::string> names;
  for (const YAML::Node& config : configs) {
    names.push_back(word_of(config["config_name"], ""));
    if (configs.size() == 1 || names.back() == "default" || config["default"].as<bool>(false)) return config;
  }
  throw InputError("{}: its {} lists several data sets ({}) and no default; name the folder or the files of one", place,
                   kDataCard, hub::a_few(names));
}

std::vector<std::string> split_patterns(const YAML::Node& config, Split split, std::string_view place) {
  const std::vector<YAML::Node> entries = entries_of(config["data_files"]);
  std::vector<std::string> names;
  names.reserve(entries.size());
  for (const YAML::Node& entry : entries) names.push_back(entry.IsMap() ? word_of(entry["split"]) : "train");
  const std::vector<std::string> chosen = splits_for(split, names);
  const fs::path folder = word_of(config["data_dir"], "");
  std::vector<std::string> patterns;
  for (size_t at = 0; at < entries.size(); ++at) {
    if (std::ranges::find(chosen, names[at]) == chosen.end()) continue;
    for (const YAML::Node& path : entries_of(entries[at].IsMap() ? entries[at]["path"] : entries[at])) {
      if (patterns.size() == kMostCardPatterns) throw YAML::Exception(path.Mark(), "it lists too many paths");
      patterns.push_back((folder / word_of(path)).lexically_normal());
    }
  }
  if (chosen.size() > 1 && label_of(chosen.front()) != Label::kNone && !patterns.empty()) {
    throw InputError(
        "{0}: its {1} lists several splits that could be meant ({2}); name the files of one, as in '{0}/{3}'", place,
        kDataCard, fmt::join(chosen, ", "), patterns.front());
  }
  return patterns;
}

}  // namespace

std::vector<std::string> card_files(std::string_view card, const std::vector<std::string>& paths, Split split,
                                    std::string_view place) {
  try {
    const std::vector<YAML::Node> configs = card_configs(card);
    if (configs.empty()) return {};
    const YAML::Node config = default_config(configs, place);
    const std::vector<std::string> patterns = split_patterns(config, split, place);
    const std::string folder = word_of(config["data_dir"], "");
    const bool by_name = !config["data_files"] && !folder.empty();
    std::vector<std::string> files;
    for (const std::string& path : paths) {
      const auto lists = [&](const std::string& pattern) { return hub::path_matches(pattern, path); };
      if (by_name ? lists(folder) : std::ranges::any_of(patterns, lists)) files.push_back(path);
    }
    return by_name ? paths_for(split, data_among(files), place) : data_among(files);
  } catch (const YAML::Exception& error) {
    throw InputError("{}: the configs at the top of {} can't be read ({}); correct them, or name the files to read",
                     place, kDataCard, error.msg);
  }
}

}  // namespace graft::data
