#include "workflows/inputs/run_settings.h"

#include <yaml-cpp/yaml.h>

#include "base/error.h"
#include "options/yaml_file.h"

namespace graft::workflows {

bool holds_run_settings(const fs::path& folder) { return fs::exists(folder / "run.yaml"); }

void read_run_settings(const fs::path& folder, const Options& options) {
  if (!holds_run_settings(folder)) return;
  const std::string path = (folder / "run.yaml").string();
  try {
    const YAML::Node root = YAML::Load(read_yaml_file(path));
    if (!root.IsMap()) return;
    for (const Option& option : options) {
      const YAML::Node value = root[option.key()];
      if (!value || value.IsNull()) continue;
      option.set(value.IsSequence() ? value.as<std::vector<std::string>>() : std::vector{value.as<std::string>()},
                 fmt::format("{}:{}: {}", path, value.Mark().line + 1, option.key()));
    }
  } catch (const YAML::Exception& error) {
    throw InputError("{}:{}: not valid YAML: {}", path, error.mark.line + 1, error.msg);
  }
}

}  // namespace graft::workflows
