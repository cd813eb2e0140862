#include "workflows/inputs/unused_gpu.h"

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/process.h"
#include "base/spelling.h"
#include "ops/cuda/device.h"

namespace graft::workflows {
namespace {

// Looks for /dev/nvidia0 and the like. A container has the device files of only the GPUs that it was given.
bool has_gpu_device_file() {
  std::error_code unreadable;
  for (const auto& entry : fs::directory_iterator("/dev", unreadable)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("nvidia") && name.find_first_of("0123456789") == std::size("nvidia") - 1) return true;
  }
  return false;
}

}  // namespace

void check_for_unused_gpu() {
  if (!ops::cuda::build_description().empty()) return;
  Variables variables = environment();
  const auto visible = variables.find("CUDA_VISIBLE_DEVICES");
  if (visible != variables.end() && (visible->second.empty() || visible->second == "-1")) return;
  // NVIDIA's device plugin lists a pod's GPUs here. "all" proves nothing, since every CUDA base image sets it.
  const std::string listed = variables["NVIDIA_VISIBLE_DEVICES"];
  const bool is_listed = !listed.empty() && listed != "all" && listed != "none" && listed != "void";
  if (!is_listed && !has_gpu_device_file()) return;
  if (variables.contains("KUBERNETES_SERVICE_HOST")) {
    throw InputError(
        "this pod has a GPU, but its image is Graft's build for the CPU; use an image built with CUDA=1, or ask for "
        "no GPU, or give {}",
        spell("device", "cpu"));
  }
  log::warn(
      "running on the CPU: there is an NVIDIA GPU, but this build can't use it (`make CUDA=1` makes one that can)");
}

}  // namespace graft::workflows
