#include "jobs/submission.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <random>

#include "base/error.h"
#include "jobs/command.h"
#include "jobs/credentials.h"
#include "jobs/resources.h"

namespace graft::jobs {
namespace {

std::string random_word(std::string_view letters, size_t size) {
  std::random_device source;
  std::string word;
  while (word.size() < size) word += letters[source() % letters.size()];
  return word;
}

constexpr std::string_view kHexDigits = "0123456789abcdef";

// An entry of a container's `env`. The value goes to the submission's Secret, under the key "OWNER.NAME".
Json secret_variable(const std::string& name, const std::string& value, const std::string& owner,
                     Submission& submission) {
  const auto is_allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '.' || c == '-'; };
  if (name.empty() || !std::ranges::all_of(name, is_allowed))
    throw InputError("{:?} can't be a variable's name; use letters, digits and _", name.substr(0, name.find('=')));
  const std::string key = fmt::format("{}.{}", owner, name);
  submission.secrets[key] = value;
  Json variable;
  variable["name"] = name;
  variable["valueFrom"]["secretKeyRef"]["name"] = submission.secret_name;
  variable["valueFrom"]["secretKeyRef"]["key"] = key;
  return variable;
}

Json initializer_section(const Initializer& initializer, const std::string& kind, Submission& submission) {
  if (has_url_credentials(initializer.storage_uri)) {
    throw InputError(
        "the {}'s address has a password or a signature, which would be stored in the job; use a token or keys", kind);
  }
  Json section = Json::object();
  if (!initializer.storage_uri.empty()) section["storageUri"] = escaped_for_kubernetes(initializer.storage_uri);
  Pairs secrets = initializer.env;
  for (const auto& [name, value] : initializer.settings) {
    if (has_url_credentials(value)) {
      secrets[name] = value;
    } else {
      section["env"].push_back(Json{{"name", name}, {"value", escaped_for_kubernetes(value)}});
    }
  }
  for (const auto& [name, value] : secrets) section["env"].push_back(secret_variable(name, value, kind, submission));
  return section;
}

// pip's settings are variables, so that an index with a password is a secret like any other.
Pairs trainer_environment(const RuntimeConfig& config) {
  Pairs environment = config.env;
  if (config.packages.empty()) return environment;
  const Words& urls = config.pip.index_urls;
  if (!urls.empty()) environment["PIP_INDEX_URL"] = urls[0];
  if (urls.size() > 1)
    environment["PIP_EXTRA_INDEX_URL"] = fmt::to_string(fmt::join(urls.begin() + 1, urls.end(), " "));
  if (config.pip.install_as_user) environment["PIP_USER"] = "1";
  return environment;
}

// Moves each credential in the trainer's command to the Secret, and leaves $(NAME) in its place. The kubelet fills that
// in from the container's variables, so the program gets the same words.
void move_credentials_to_secret(Json& trainer, Submission& submission) {
  const Pairs known = submission.secrets;
  Json variables = Json::array();
  std::string previous;
  for (const char* field : {"command", "args"}) {
    if (!at(trainer, field).is_array()) continue;
    for (Json& item : trainer[field]) {
      const std::string stored = item.is_string() ? item.get<std::string>() : "";
      const std::string word = expanded_as_kubernetes(stored, {});
      const size_t start = credential_start(word, std::exchange(previous, word), known);
      // A word of TrainerCommand or TrainerArgs may refer to a variable itself, which wouldn't work from a Secret.
      if (start == std::string::npos || escaped_for_kubernetes(word) != stored) continue;
      const std::string name = fmt::format("GRAFT_ARGUMENT_{}", variables.size());
      variables.push_back(secret_variable(name, word.substr(start), "trainer", submission));
      item = fmt::format("{}$({})", word.substr(0, start), name);
    }
  }
  for (const Json& variable : variables) trainer["env"].push_back(variable);
}

// A cluster restarts failed pods with the same command, and a run in the job's own volume can only be this job's.
Words with_resume(Words command) {
  const bool trains = command.size() > 1 && command[0] == "graft" && among(command[1], {"train", "pretrain"});
  const auto is_resume = [](const std::string& word) { return word == "--resume" || word.starts_with("--resume="); };
  if (trains && is_inside(output_folder(command), "/workspace") && std::ranges::none_of(command, is_resume))
    command.emplace_back("--resume");
  return command;
}

// Whether the command is `tune run` followed only by overrides. The controller adds the recipe, if those two words are
// the whole command.
bool lacks_recipe(const Words& command) {
  const auto is_override = [](const std::string& word) {
    return word.starts_with('~') || (!word.starts_with('-') && word.find('=') != std::string::npos);
  };
  return command.size() >= 2 && command[0] == "tune" && command[1] == "run" &&
         std::all_of(command.begin() + 2, command.end(), is_override);
}

Json trainer_section(const Request& request, Submission& submission) {
  const Trainer& trainer = request.trainer;
  Json variables;
  Words names;
  for (const auto& [name, value] : trainer_environment(request.config)) {
    variables.push_back(secret_variable(name, value, "trainer", submission));
    names.push_back(name);
  }

  Words command = with_resume(trainer_command(trainer, request.config, submission.runtime, names));
  for (std::string& word : command) word = escaped_for_kubernetes(word);
  Json section;
  if (!trainer.image.empty()) section["image"] = trainer.image;
  if (submission.runtime.framework() == "torchtune" && !request.config.packages.empty())
    throw InputError("a torchtune runtime can't install packages, as its command must be `tune run`; use an image");
  if (!command.empty()) {
    // `args` is set even if it is empty, because the runtime's own arguments would apply otherwise.
    const bool is_tune = submission.runtime.framework() == "torchtune" && lacks_recipe(command);
    const auto first_argument = is_tune ? command.begin() + 2 : command.end();
    section["command"] = Words(command.begin(), first_argument);
    section["args"] = Words(first_argument, command.end());
  }
  if (!variables.empty()) section["env"] = variables;
  if (trainer.num_nodes) section["numNodes"] = *trainer.num_nodes;
  if (trainer.num_proc_per_node) section["numProcPerNode"] = *trainer.num_proc_per_node;
  if (!trainer.resources_per_node.empty())
    section["resourcesPerNode"] = resource_requirements(trainer.resources_per_node);
  return section;
}

const Json& node_resources(const Submission& submission) {
  const Json& own = at(submission.trainer(), "resourcesPerNode");
  return own.is_null() ? at(submission.runtime.trainer_container(), "resources") : own;
}

}  // namespace

int64_t Submission::gpus_per_node() const { return gpus_in(node_resources(*this)); }

std::optional<int64_t> Submission::torch_processes() const {
  if (const auto given = number_at(trainer(), "numProcPerNode")) return given;
  if (gpus_per_node() > 0) return std::nullopt;
  return std::max<int64_t>(cpus_in(node_resources(*this)), 1);
}

Submission make_submission(const Request& request, const Runtime& runtime) {
  Submission submission{runtime};
  Json& job = submission.job;
  const std::string name =
      request.name.empty() ? random_word("abcdefghijklmnopqrstuvwxyz", 1) + random_word(kHexDigits, 11) : request.name;
  // An earlier job of the same name may have a Secret that is yet to be collected.
  submission.secret_name = fmt::format("{}-{}", name, random_word(kHexDigits, 5));
  job["apiVersion"] = kApiVersion;
  job["kind"] = "TrainJob";
  job["metadata"]["name"] = name;
  job["spec"]["runtimeRef"]["name"] = runtime.name();
  job["spec"]["runtimeRef"]["kind"] = runtime.kind();

  for (const auto& [kind, initializer] : request.initializers)
    job["spec"]["initializer"][kind] = initializer_section(initializer, kind, submission);
  if (Json section = trainer_section(request, submission); !section.is_null()) job["spec"]["trainer"] = section;
  // The controller would start a process for each CPU, each with a copy of the model. One Graft process uses all the
  // CPUs.
  if (runtime.framework() == "graft" && !request.trainer.num_proc_per_node && submission.torch_processes() > 1)
    job["spec"]["trainer"]["numProcPerNode"] = 1;
  if (!request.patch.is_null()) job.update(request.patch, /*merge_objects=*/true);
  if (submission.trainer().is_object()) move_credentials_to_secret(job["spec"]["trainer"], submission);
  return submission;
}

}  // namespace graft::jobs
