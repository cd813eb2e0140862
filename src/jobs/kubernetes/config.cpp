#include "jobs/kubernetes/config.h"

#include <fmt/ranges.h>

#include "base/error.h"
#include "jobs/programs.h"
#include "jobs/validation.h"
#include "net/base64.h"

namespace graft::jobs {
namespace {

// A cluster, a user or a context, and the file that it came from.
struct Entry {
  Json fields;
  fs::path file;

  fs::path path(const std::string& field) const { return file.parent_path() / text_at(fields, field); }

  // Reads a field that is given either in base64, as FIELD-data, or as the name of a file.
  std::string contents(const std::string& field) const {
    std::string encoded = text_at(fields, field + "-data");
    if (encoded.empty()) return text_at(fields, field).empty() ? "" : read_file(path(field));
    // A value that was pasted in may be wrapped over lines, or may have lost its padding.
    std::erase_if(encoded, [](char letter) { return letter == ' ' || letter == '\r' || letter == '\n'; });
    while (encoded.size() % 4 != 0) encoded += '=';
    std::optional<std::string> bytes = net::decode_base64(encoded);
    if (!bytes) throw InputError("{}: {}-data is not base64", file.string(), field);
    return *std::move(bytes);
  }
};

// Several kubeconfig files, merged as kubectl merges them: the first file that sets a value wins.
class Kubeconfig {
 public:
  void add(const fs::path& file) {
    for (Json& document : parse_documents(read_file(file), file.string()))
      files_.push_back({std::move(document), fs::absolute(file)});
  }

  std::string current_context() const {
    for (const Entry& file : files_) {
      if (std::string name = text_at(file.fields, "current-context"); !name.empty()) return name;
    }
    return "";
  }

  Entry entry(const std::string& kind, const std::string& name) const {
    Words names;
    for (const Entry& file : files_) {
      for (const Json& entry : at(file.fields, kind + "s")) {
        names.push_back(text_at(entry, "name"));
        if (names.back() == name) return {at(entry, kind), file.file};
      }
    }
    throw InputError("the kubeconfig has no {} {:?}; it has [{}]", kind, name, fmt::join(names, ", "));
  }

 private:
  std::vector<Entry> files_;
};

void read_server(const Entry& entry, Cluster& cluster) {
  cluster.server = text_at(entry.fields, "server");
  while (cluster.server.ends_with('/')) cluster.server.pop_back();
  if (!cluster.server.starts_with("https://"))
    throw InputError("{}: the cluster's server must start with https://", entry.file.string());
  if (at(entry.fields, "insecure-skip-tls-verify") == true) {
    throw InputError("{}: insecure-skip-tls-verify isn't supported; give the cluster's certificate-authority",
                     entry.file.string());
  }
  cluster.authority = entry.contents("certificate-authority");
  cluster.server_name = text_at(entry.fields, "tls-server-name");
  cluster.proxy = text_at(entry.fields, "proxy-url");
}

void read_user(const Entry& user, const Entry& server, Cluster& cluster) {
  for (const char* field : {"auth-provider", "username", "as", "as-uid", "as-groups"}) {
    if (at(user.fields, field).is_null()) continue;
    throw InputError("{}: a user's `{}` isn't supported; use a token, a client certificate or an exec plugin",
                     user.file.string(), field);
  }
  cluster.credentials = {text_at(user.fields, "token"), user.contents("client-certificate"),
                         user.contents("client-key")};
  if (!text_at(user.fields, "tokenFile").empty()) cluster.token_file = user.path("tokenFile");
  cluster.plugin = at(user.fields, "exec");
  if (text_at(cluster.plugin, "command").find('/') != std::string::npos)
    cluster.plugin["command"] = user.path("exec/command").string();
  if (at(cluster.plugin, "provideClusterInfo") != true) return;
  for (const char* field : {"server", "tls-server-name", "certificate-authority-data", "proxy-url"}) {
    if (server.fields.contains(field)) cluster.plugin_cluster[field] = server.fields[field];
  }
  const Json& extension = named(at(server.fields, "extensions"), "client.authentication.k8s.io/exec");
  if (!extension.is_null()) cluster.plugin_cluster["config"] = at(extension, "extension");
}

std::optional<Cluster> from_kubeconfig(const ClusterChoice& choice, const Variables& variables) {
  Kubeconfig config;
  if (choice.config_file.empty()) {
    const std::string usual = value_of(variables, "HOME") + "/.kube/config";
    for (const std::string& file : path_list(value_of(variables, "KUBECONFIG", usual))) {
      if (std::error_code unreadable; fs::exists(file, unreadable)) config.add(file);
    }
  } else {
    config.add(choice.config_file);
  }
  const std::string name = choice.context.empty() ? config.current_context() : choice.context;
  if (name.empty() && !choice.config_file.empty())
    throw InputError("{}: has no current-context; name a context", choice.config_file);
  if (name.empty()) return std::nullopt;

  const Json context = config.entry("context", name).fields;
  const Entry server = config.entry("cluster", text_at(context, "cluster"));
  Cluster cluster{.name_space = text_at(context, "namespace")};
  read_server(server, cluster);
  if (const std::string user = text_at(context, "user"); !user.empty())
    read_user(config.entry("user", user), server, cluster);
  return cluster;
}

std::optional<Cluster> from_pod(const fs::path& account, const Variables& variables) {
  std::string host = value_of(variables, "KUBERNETES_SERVICE_HOST");
  if (host.empty() || !fs::exists(account / "token")) return std::nullopt;
  if (host.find(':') != std::string::npos) host = "[" + host + "]";
  const std::string name_space = fs::exists(account / "namespace") ? read_file(account / "namespace") : "";
  return Cluster{.server = fmt::format("https://{}:{}", host, value_of(variables, "KUBERNETES_SERVICE_PORT", "443")),
                 .authority = read_file(account / "ca.crt"),
                 .name_space = name_space.substr(0, name_space.find('\n')),
                 .token_file = account / "token"};
}

}  // namespace

std::optional<Cluster> find_cluster(const ClusterChoice& choice, const Variables& variables) {
  std::optional<Cluster> cluster = from_kubeconfig(choice, variables);
  if (!cluster) cluster = from_pod(choice.service_account, variables);
  if (!cluster) return std::nullopt;
  if (!choice.name_space.empty()) cluster->name_space = choice.name_space;
  if (cluster->name_space.empty()) cluster->name_space = "default";
  check_object_name(cluster->name_space, "namespace");
  return cluster;
}

}  // namespace graft::jobs
