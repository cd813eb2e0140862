#include "jobs/kubernetes/login.h"

#include "base/error.h"
#include "jobs/programs.h"

namespace graft::jobs {
namespace {

// Runs the exec plugin, and returns the `status` of its ExecCredential. The plugin inherits standard error, on which it
// may ask the user to open a browser.
Json run_plugin(const Cluster& cluster) {
  const Json& plugin = cluster.plugin;
  Words words = words_at(plugin, "args");
  words.insert(words.begin(), text_at(plugin, "command"));
  if (text_at(plugin, "interactiveMode") == "Always")
    throw InputError("the kubeconfig's plugin {} needs a terminal, which it can't be given; use a token", words[0]);

  Json exec_info;
  exec_info["apiVersion"] = at(plugin, "apiVersion");
  exec_info["kind"] = "ExecCredential";
  exec_info["spec"]["interactive"] = false;
  if (!cluster.plugin_cluster.is_null()) exec_info["spec"]["cluster"] = cluster.plugin_cluster;
  Variables variables = environment();
  for (const Json& variable : at(plugin, "env")) variables[text_at(variable, "name")] = text_at(variable, "value");
  variables["KUBERNETES_EXEC_INFO"] = exec_info.dump();

  ChildProcess::Command command;
  try {
    command = command_from(words, variables);
  } catch (const InputError& error) {
    throw InputError("the kubeconfig's plugin: {}. {}", error.what(), text_at(plugin, "installHint"));
  }
  const Descriptor input = Descriptor::null();
  const Descriptor output = Descriptor::in_memory();
  command.input = input.number();
  command.output = output.number();
  if (const int status = run_to_end(command); status != 0)
    throw Error("the kubeconfig's plugin {} ended with status {}; sign in again", words[0], status);
  Json status = at(Json::parse(output.contents(), nullptr, false), "status");
  if (text_at(status, "token").empty() && text_at(status, "clientKeyData").empty())
    throw Error("the kubeconfig's plugin {} printed no ExecCredential with a token or a certificate", words[0]);
  return status;
}

std::optional<std::time_t> parse_time(const std::string& text) {
  std::tm parts{};
  const char* rest = strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &parts);
  if (rest == nullptr) return std::nullopt;
  while (*rest == '.' || std::isdigit(static_cast<unsigned char>(*rest)) != 0) ++rest;
  std::tm zone{};
  strptime(rest, "%z", &zone);
  return timegm(&parts) - zone.tm_gmtoff;
}

}  // namespace

Credentials Login::credentials(const Cluster& cluster) {
  Credentials credentials = cluster.credentials;
  if (!cluster.token_file.empty()) credentials.token = read_file(cluster.token_file);
  if (!cluster.plugin.is_null() && credentials.token.empty() && credentials.key.empty()) {
    const std::scoped_lock lock(mutex_);
    if (!issued_ || (expiry_ && *expiry_ <= std::time(nullptr))) {
      const Json status = run_plugin(cluster);
      issued_ = {text_at(status, "token"), text_at(status, "clientCertificateData"), text_at(status, "clientKeyData")};
      expiry_ = parse_time(text_at(status, "expirationTimestamp"));
    }
    credentials = *issued_;
  }
  std::erase_if(credentials.token, [](unsigned char letter) { return letter <= ' '; });
  return credentials;
}

void Login::forget() {
  const std::scoped_lock lock(mutex_);
  issued_.reset();
}

}  // namespace graft::jobs
