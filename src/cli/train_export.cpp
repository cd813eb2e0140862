#include "cli/train_export.h"

#include <ATen/Parallel.h>

#include "base/log.h"
#include "cli/exporting.h"
#include "export/gguf.h"
#include "export/merged.h"
#include "export/staging.h"

namespace graft::cli {
namespace {

// In a folder that `train --export` made, and may therefore write to again.
constexpr const char* kMadeByTraining = ".exported-by-train";

void require_room(const fs::path& folder) {
  if (exporting::is_vacant(folder) || fs::exists(folder / kMadeByTraining)) return;
  throw InputError("{} is in the way; move it, or export with `graft export` afterwards", folder.string());
}

void check_target(const std::string& target, const exporting::Source& source) {
  if (target.starts_with("vllm")) return exporting::check_for_vllm(source, release_of(target));
  if (target == "gguf" && source.adapter != nullptr) {
    exporting::check_gguf_adapter(source);
    if (!source.trained_on_nf4) return;
    throw InputError("llama.cpp would put the adapter on other weights than its NF4 ones; use --export gguf-merged");
  }
  if (target.starts_with("gguf")) return exporting::check_gguf_model(source);
  model::merge(source.decoder, source.base_folder);
}

}  // namespace

std::vector<std::string> train_export_targets() {
  return {"merged", "vllm", "vllm-0.11", "vllm-0.12", "gguf", "gguf-merged"};
}

void check_train_export(const std::string& target, const exporting::Source& source, const fs::path& run_folder) {
  try {
    require_room(run_folder / target);
    check_target(target, source);
  } catch (const InputError& error) {
    throw InputError("--export {}: {}", target, error.what());
  }
}

fs::path export_finished_run(const std::string& target, const fs::path& run_folder) {
  fs::path folder = run_folder / target;
  require_room(folder);
  ExportOptions options{.compute = {.threads = at::get_num_threads()},
                        .to = target.starts_with("gguf") ? "gguf" : target,
                        .output = folder.string(),
                        .merge = target == "gguf-merged"};
  options.model.adapter = fs::absolute(run_folder).string();
  log::info("{}", export_result(std::move(options), kMadeByTraining).text);
  return folder;
}

}  // namespace graft::cli
