#include "jobs/command.h"

#include "base/error.h"

namespace graft::jobs {
namespace {

// A bash script that runs two commands in turn. $1 is the number of words in the first, and the other words follow.
constexpr const char* kRunFirst = R"("${@:2:$1}" && exec "${@:$1+2}")";
// A bash script that saves $1 as a Python file and runs it. $2 is the number of words in the interpreter's command,
// which come next. The remaining words are the file's arguments.
constexpr const char* kSaveScript = R"(file=`mktemp -d -p "$GRAFT_SCRATCH"`/graft_main.py && printf %s "$1" >"$file" )"
                                    R"(&& exec "${@:3:$2}" "$file" "${@:$2+3}")";

Words joined(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Words with_script(const Words& interpreter, const std::string& script, const Words& arguments) {
  const Words shell = {"bash", "-c", kSaveScript, "graft", script, std::to_string(interpreter.size())};
  return joined(joined(shell, interpreter), arguments);
}

Words with_packages(const Words& command, const RuntimeConfig& config, bool ranks_share_node) {
  if (config.packages.empty()) return command;
  Words pip = ranks_share_node ? Words{"flock", "/tmp"} : Words();
  pip = joined(pip, {"env", "PIP_BREAK_SYSTEM_PACKAGES=1", "python", "-m", "pip", "install"});
  pip = joined(pip, {"--disable-pip-version-check", "--no-warn-script-location"});
  if (config.pip.quiet) pip.emplace_back("--quiet");
  for (const std::string& package : config.packages) {
    if (package.empty() || package.starts_with('-'))
      throw InputError("packages: {:?} is not a package; give pip's options as its PIP_* variables", package);
  }
  pip = joined(pip, config.packages);
  return joined(joined({"bash", "-c", kRunFirst, "graft", std::to_string(pip.size())}, pip), command);
}

// In a program's arguments, torchrun fills in $local_rank and reads $$ as $.
Words for_torchrun(const Words& command) {
  Words escaped = {command[0]};
  for (size_t i = 1; i < command.size(); ++i) {
    std::string& word = escaped.emplace_back();
    for (const char letter : command[i]) word.append(letter == '$' ? 2 : 1, letter);
  }
  return escaped;
}

// Returns the launcher to put before the command: "torchrun", "mpirun" or "".
std::string launcher_of(const Trainer& trainer, const Runtime& runtime) {
  const std::string program = trainer.command.empty() ? "" : fs::path(trainer.command[0]).filename().string();
  if (trainer.starts_workers) return "";
  if (runtime.policy() == "torch" && !among(program, {"torchrun", "graft", "tune"})) return "torchrun";
  if (runtime.policy() == "mpi" && !among(program, {"mpirun", "mpiexec"})) return "mpirun";
  return "";
}

}  // namespace

Words trainer_command(const Trainer& trainer, const RuntimeConfig& config, const Runtime& runtime,
                      const Words& variables) {
  const bool has_script = !trainer.script.empty();
  if (has_script && !trainer.command.empty())
    throw InputError("{} has both a function and a command; give one", trainer.name);
  if (!has_script && trainer.command.empty()) {
    if (config.packages.empty() && trainer.framework_args.empty()) return {};
    throw InputError("{} has packages or options, but no function or command to use them; give one", trainer.name);
  }

  const std::string launcher = launcher_of(trainer, runtime);
  if (launcher == "torchrun") {
    const Words torchrun = joined({launcher}, trainer.framework_args);
    return with_packages(has_script ? with_script(torchrun, trainer.script, {})
                                    : joined(joined(torchrun, {"--no-python"}), for_torchrun(trainer.command)),
                         config, false);
  }
  const Words arguments = launcher.empty() ? trainer.framework_args : Words();
  Words worker = with_packages(
      has_script ? with_script({"python"}, trainer.script, arguments) : joined(trainer.command, arguments), config,
      !launcher.empty());
  if (launcher.empty()) return worker;

  Words mpirun = {launcher, "--hostfile", std::string(kHostfile)};
  for (const std::string& name : variables) mpirun = joined(mpirun, {"-x", name});
  for (const std::string& word : worker) {
    if (word == ":") throw InputError("mpirun would read the argument ':' as the start of another program");
  }
  return joined(joined(mpirun, trainer.framework_args), worker);
}

fs::path output_folder(const Words& command) {
  fs::path folder;
  if (command.empty() || !among(command[0], {"graft", "tune"})) return folder;
  for (size_t at = 1; at < command.size(); ++at) {
    const std::string& word = command[at];
    if (word.starts_with("--output=") || word.starts_with("output_dir=")) folder = word.substr(word.find('=') + 1);
    if (command[at - 1] == "--output") folder = word;
  }
  return folder;
}

bool is_inside(const fs::path& path, const fs::path& folder) {
  const fs::path relative = path.lexically_normal().lexically_relative(folder);
  return path.is_absolute() && !relative.empty() && *relative.begin() != "..";
}

std::string escaped_for_kubernetes(std::string_view text) {
  std::string escaped;
  for (; !text.empty(); text.remove_prefix(1)) {
    if (text.starts_with("$$") || text.starts_with("$(")) escaped += '$';
    escaped += text[0];
  }
  return escaped;
}

std::string expanded_as_kubernetes(std::string_view text, const Pairs& variables) {
  std::string expanded;
  while (!text.empty()) {
    size_t length = text.starts_with("$$") ? 2 : 1;
    if (const size_t close = text.starts_with("$(") ? text.find(')') : std::string::npos; close != std::string::npos) {
      length = close + 1;
      const auto variable = variables.find(std::string(text.substr(2, close - 2)));
      expanded += variable == variables.end() ? text.substr(0, length) : variable->second;
    } else {
      expanded += text[0];
    }
    text.remove_prefix(length);
  }
  return expanded;
}

}  // namespace graft::jobs
