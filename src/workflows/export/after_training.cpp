#include "workflows/export/after_training.h"

#include <ATen/Parallel.h>

#include "base/log.h"
#include "base/spelling.h"
#include "export/gguf.h"
#include "export/merged.h"
#include "export/staging.h"
#include "workflows/export/export.h"
#include "workflows/inputs/adapter_base.h"

namespace graft::workflows {
namespace {

// This file marks a folder that an earlier start of the run exported to, and that may therefore be written to again.
constexpr const char* kMadeByTraining = ".exported-by-train";

void require_room(const fs::path& folder) {
  if (exporting::is_vacant(folder) || fs::exists(folder / kMadeByTraining)) return;
  throw InputError("{} is in the way; move it, or export with `graft export` afterwards", folder.string());
}

void check_target(const std::string& target, const exporting::Source& source) {
  if (target.starts_with("vllm")) return exporting::check_for_vllm(source, release_of(target));
  if (target == "gguf" && source.peft != nullptr) {
    exporting::check_gguf_adapter(source);
    if (!source.trained_on_nf4) return;
    throw InputError("llama.cpp would put the adapter on other weights than its {} ones; use {}",
                     four_bit_format_of(source.base_folder), spell("export", "gguf-merged"));
  }
  if (target.starts_with("gguf")) return exporting::check_gguf_model(source);
  exporting::check_merged(model::merge(source.decoder, source.adapter));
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
    throw InputError("{}: {}", spell("export", target), error.what());
  }
}

void export_finished_run(const std::string& target, const fs::path& run_folder, const ListenForStop& listen_for_stop,
                         Report& run_report) {
  log::info("saved {}; exporting it", run_folder.string());
  const std::string folder = (run_folder / target).string();
  require_room(folder);
  ExportSpec spec{.model = {.adapter = fs::absolute(run_folder).string()},
                  .compute = {.threads = at::get_num_threads()},
                  .to = target.starts_with("gguf") ? "gguf" : target,
                  .output = folder,
                  .merge = target == "gguf-merged"};
  log::info("{}", export_result(std::move(spec), kMadeByTraining, listen_for_stop).text);
  run_report.json["export"] = folder;
  run_report.text += fmt::format("\nExported to {}", folder);
}

}  // namespace graft::workflows
