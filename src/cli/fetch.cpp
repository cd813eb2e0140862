#include <array>
#include <cstdlib>
#include <ranges>

#include "base/log.h"
#include "base/process.h"
#include "cli/commands.h"
#include "cli/positional.h"
#include "hub/copy.h"

namespace graft::cli {
namespace {

// Each pair is a variable that Kubeflow's SDK gives an initializer, and the hub's or AWS's name for the same setting.
constexpr auto kInitializerVariables = std::to_array<std::pair<const char*, const char*>>({
    {"ACCESS_TOKEN", "HF_TOKEN"},
    {"ENDPOINT", "AWS_ENDPOINT_URL_S3"},
    {"ACCESS_KEY_ID", "AWS_ACCESS_KEY_ID"},
    {"SECRET_ACCESS_KEY", "AWS_SECRET_ACCESS_KEY"},
    {"REGION", "AWS_REGION"},
});

std::string trimmed(std::string text) {
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  return text.erase(0, text.find_first_not_of(" \t\r\n"));
}

// A Secret that was made from a file ends in a line break.
std::string variable(const char* name) { return trimmed(environment()[name]); }

// These names are common enough to mean something else, so they count only together with STORAGE_URI.
void read_initializer_variables(hub::CopyRequest& request) {
  if (variable("ACCESS_KEY_ID").empty() != variable("SECRET_ACCESS_KEY").empty())
    throw InputError("only one of ACCESS_KEY_ID and SECRET_ACCESS_KEY is set; set both or neither");
  if (!variable("ACCESS_KEY_ID").empty()) unsetenv("AWS_SESSION_TOKEN");  // It would belong to other keys.
  for (const auto& [given, usual] : kInitializerVariables) {
    if (const std::string value = variable(given); !value.empty()) setenv(usual, value.c_str(), 1);
  }
  request.role = variable("ROLE_ARN");
  const std::string patterns = variable("IGNORE_PATTERNS");
  for (const auto part : std::views::split(patterns, ',')) {
    request.ignored.push_back(trimmed({part.begin(), part.end()}));
  }
}

// A pod's own disk is small and is deleted with the pod. On the volume, the cache is still there after a restart.
std::optional<fs::path> move_cache_to_volume(const fs::path& output) {
  const char* chosen[] = {"HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "GRAFT_CACHE"};
  if (variable("KUBERNETES_SERVICE_HOST").empty()) return std::nullopt;
  if (std::ranges::any_of(chosen, [](const char* name) { return !variable(name).empty(); })) return std::nullopt;
  return hub::move_cache_into(output);
}

}  // namespace

int fetch_command(Arguments arguments) {
  hub::CopyRequest request;
  std::string output;
  std::string kind;
  bool json = false;
  const Options options = {
      {.name = "uri",
       .target = &request.uri,
       .help = "[hf://]owner/name[@revision][/path] or s3://bucket/key (default: $STORAGE_URI)",
       .placeholder = "URI"},
      {.name = "output",
       .target = &output,
       .help = "A folder for the files (default: the cache)",
       .placeholder = "DIR"},
      {.name = "kind",
       .target = &kind,
       .help = "What a name on the hub refers to (default: a model, if there is one)",
       .choices = {"model", "dataset"}},
      {.name = "ignore-patterns", .target = &request.ignored, .help = "Files to leave out", .placeholder = "GLOB"},
      {.name = "json", .target = &json, .help = "Print the folder and its files as JSON"}};
  const Usage usage{"fetch", "Downloads URI, which is short for --uri URI, and prints the folder that holds it.",
                    "graft fetch hf://HuggingFaceTB/SmolLM2-135M-Instruct --output model"};
  if (!parse_options(usage, options, with_positional_as("uri", arguments, options))) return 0;

  const std::string storage_uri = variable("STORAGE_URI");
  if (request.uri.empty()) request.uri = storage_uri;
  if (request.uri.empty()) throw InputError("give an address, or set STORAGE_URI; for example: {}", usage.example);
  if (!kind.empty()) request.kind = kind == "model" ? hub::RepoKind::kModel : hub::RepoKind::kDataset;
  if (!output.empty()) hub::check_writable("--output", output);
  std::optional<fs::path> own_cache;
  if (request.uri == storage_uri) {
    if (output.empty()) throw InputError("with STORAGE_URI, --output is required, such as /workspace/model");
    read_initializer_variables(request);
    own_cache = move_cache_to_volume(output);
  }

  const hub::Snapshot snapshot = hub::fetch_copy(request);
  if (!snapshot.selection.note.empty()) log::warn("{}: {}", request.uri, snapshot.selection.note);
  const bool copied = !output.empty() && hub::place_copy(snapshot, output, own_cache.has_value());
  if (own_cache && copied) fs::remove_all(*own_cache);  // This volume has no hard links.

  const std::string folder = output.empty() ? snapshot.folder.string() : output;
  const Json report = {{"folder", folder}, {"files", snapshot.selection.paths}};
  fmt::print("{}\n", json ? report.dump(-1, ' ', false, Json::error_handler_t::replace) : folder);
  return 0;
}

}  // namespace graft::cli
