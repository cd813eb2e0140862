// The commands' arguments, and the commands that train nothing.
#include "cli/tune/commands.h"

#include <algorithm>
#include <cstdlib>

#include "base/log.h"
#include "base/plural.h"
#include "cli/tune/invocation.h"
#include "frontends/torchtune/config/config.h"
#include "frontends/torchtune/config/yaml.h"
#include "hub/copy.h"

namespace graft::cli::tune {
namespace {

using namespace torchtune;

// A command's words, from which its options are taken one by one.
class Words {
 public:
  Words(std::string_view command, Arguments arguments)
      : command_(command), words_(arguments.begin(), arguments.end()) {}

  bool flag(std::string_view name) { return std::erase(words_, name) > 0; }

  std::vector<std::string> values(const std::string& name) {
    std::vector<std::string> found;
    for (auto word = words_.begin(); word != words_.end();) {
      if (word->starts_with(name + "=")) {
        found.push_back(word->substr(name.size() + 1));
        word = words_.erase(word);
      } else if (*word == name) {
        if (word + 1 == words_.end()) throw InputError("{} needs a value", name);
        found.push_back(word[1]);
        word = words_.erase(word, word + 2);
      } else {
        ++word;
      }
    }
    return found;
  }

  std::string value(const std::string& name, const std::string& otherwise = "") {
    const std::vector<std::string> found = values(name);
    return found.empty() ? otherwise : found.back();
  }

  const std::vector<std::string>& rest() const { return words_; }
  const std::vector<std::string>& exactly(size_t count) const {
    for (const std::string& word : words_) {
      if (word.starts_with('-'))
        throw InputError("{} is not an option of `tune {}`", word.substr(0, word.find('=')), command_);
    }
    if (words_.size() != count)
      throw InputError("`tune {0}` takes {1}, not {2}; see `tune {0} --help`", command_, counted(count, "argument"),
                       words_.size());
    return words_;
  }

 private:
  std::string_view command_;
  std::vector<std::string> words_;
};

}  // namespace

Invocation read_invocation(Arguments arguments) {
  TorchrunOptions torchrun = TorchrunOptions::read(arguments);
  arguments = arguments.subspan(torchrun.words);
  const RecipeKind* kind = arguments.empty() ? nullptr : find_recipe(arguments[0]);
  if (kind == nullptr) {
    throw InputError("{}; `tune ls` lists the four that there are. Python recipes can't be run",
                     arguments.empty() ? "a recipe is required" : arguments[0] + " is not a supported recipe");
  }
  if (torchrun.words > 0 && !kind->distributed)
    throw InputError("{} does not support distributed training; leave out the options before it", kind->name);
  Words words("run", arguments.subspan(1));
  const std::string config = words.value("--config");
  if (config.empty()) throw InputError("--config is required: a YAML file, or a name from `tune ls`");
  const YamlMapping file = load_config(config);
  return {std::move(torchrun), read_recipe(*kind, with_overrides(file.values, words.rest()), file)};
}

int ls_command(Arguments arguments) {
  Words("ls", arguments).exactly(0);
  fmt::print("{:<40} {:<40}\n", "RECIPE", "CONFIG");
  for (const RecipeKind& recipe : kRecipes) {
    std::string_view first = recipe.name;
    for (const std::string& name : built_in_names(recipe))
      fmt::print("{:<40} {:<40}\n", std::exchange(first, ""), name);
  }
  return 0;
}

int cp_command(Arguments arguments) {
  Words words("cp", arguments);
  const bool short_form = words.flag("-n");
  const bool no_clobber = words.flag("--no-clobber") || short_form;
  const bool make_parents = words.flag("--make-parents");
  const std::string name = words.exactly(2)[0];
  const std::optional<Json> config = built_in_config(name);
  if (find_recipe(name) != nullptr) throw InputError("{} is part of the program, not a file; copy a config", name);
  if (!config) throw InputError("{} is not a built-in config; `tune ls` lists them", name);
  fs::path file = words.rest()[1];
  if (fs::is_directory(file) || !file.has_filename()) {
    file /= fs::path(name + ".yaml").filename();
  } else {
    file.replace_extension(".yaml");
  }
  if (no_clobber && fs::exists(file)) {
    fmt::print("File already exists at {}, not overwriting.\n", fs::absolute(file).string());
    return 0;
  }
  const fs::path folder = fs::absolute(file).parent_path();
  if (make_parents) fs::create_directories(folder);
  if (!fs::is_directory(folder)) throw InputError("{}: no such folder; --make-parents creates it", folder.string());
  write_file(file, yaml_text(*config));
  fmt::print("Copied file to {}\n", file.lexically_normal().string());
  return 0;
}

int cat_command(Arguments arguments) {
  Words words("cat", arguments);
  const KeyOrder order = words.flag("--sort") ? KeyOrder::kSorted : KeyOrder::kGiven;
  fmt::print("{}", yaml_text(load_config(words.exactly(1)[0]).values, order));
  return 0;
}

int validate_command(Arguments arguments) {
  const YamlMapping file = load_config(Words("validate", arguments).exactly(1)[0]);
  // A config doesn't name its recipe. The distributed ones read every key that the others do.
  const Json model = resolved(file.values).value("model", Json());
  const bool lora = model.is_object() && model.value(kComponent, Json()).dump().find("lora_") != std::string::npos;
  const Recipe recipe =
      read_recipe(*find_recipe(lora ? "lora_finetune_distributed" : "full_finetune_distributed"), file.values, file);
  for (const std::string& notice : recipe.notices) log::warn("{}", notice);
  fmt::print("Config is well-formed!\n");
  return 0;
}

int download_command(Arguments arguments) {
  Words words("download", arguments);
  if (words.value("--source", "huggingface") != "huggingface")
    throw InputError("--source: only huggingface is supported");
  if (const std::string token = words.value("--hf-token"); !token.empty()) setenv("HF_TOKEN", token.c_str(), 1);
  fs::path folder = words.value("--output-dir");
  hub::CopyRequest request{.kind = hub::RepoKind::kModel, .ignored = words.values("--ignore-patterns")};
  request.uri = words.exactly(1)[0];
  const std::optional<hub::Address> address = hub::parse_address(request.uri, hub::RepoKind::kModel);
  if (!address) throw InputError("`tune download` takes a model's name on the hub, as OWNER/NAME");
  if (folder.empty()) folder = "/tmp" / fs::path(address->name).filename();

  hub::check_writable("--output-dir", folder);
  const fs::path cache = hub::move_cache_into(folder);
  const hub::Snapshot snapshot = hub::fetch_copy(request);
  if (hub::place_copy(snapshot, folder, /*may_link=*/true)) fs::remove_all(cache);
  write_json(folder / hub::kOriginFile, {{"repo_id", address->name}});
  fmt::print("Successfully downloaded model repo and wrote to the following locations:\n");
  for (const std::string& path : snapshot.selection.paths) fmt::print("{}\n", (folder / path).string());
  return 0;
}

}  // namespace graft::cli::tune
