#include <torch/version.h>

#include "base/plural.h"
#include "base/progress.h"
#include "base/system.h"
#include "cli/commands.h"
#include "kernels/cpu/simd.h"
#include "ops/cuda/device.h"
#include "parallel/nccl.h"
#include "workflows/inputs/compute.h"

namespace graft::cli {
namespace {

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json examine(workflows::Compute& compute) {
  const auto backend = compute.start(workflows::Work::kFrozenWeights);
  Json gpus = Json::array();
  for (const auto& [name, capability, bytes] : ops::cuda::gpus())
    gpus.push_back({{"name", name}, {"capability", capability}, {"memory_bytes", bytes}});
  Json checks = Json::array();
  for (const auto& [name, error, tolerance, failure] : ops::cuda::checks_of(*backend))
    checks.push_back({{"kernel", name}, {"error", error}, {"tolerance", tolerance}, {"failure", or_null(failure)}});
  return {
      {"version", GRAFT_VERSION},
      {"libtorch", TORCH_VERSION},
      {"cuda", or_null(ops::cuda::build_description())},
      {"nccl", or_null(parallel::nccl_version())},
      {"cpu", {{"simd", kernels::cpu::simd_target()}, {"cores", usable_cores()}, {"memory_bytes", usable_memory()}}},
      {"gpus", gpus},
      {"device", backend->device().str()},
      {"kernels", backend->description()},
      {"precision", compute.precision},
      {"checks", checks}};
}

void print(const Json& found) {
  const auto text = [](const Json& value) { return value.is_string() ? value.get<std::string>() : value.dump(); };
  fmt::print("build:   graft {}, LibTorch {}, {}\n", text(found["version"]), text(found["libtorch"]),
             found["cuda"].is_null() ? "without CUDA" : text(found["cuda"]) + ", NCCL " + text(found["nccl"]));
  const Json& cpu = found["cpu"];
  fmt::print("cpu:     {}, {}, {} of memory\n", text(cpu["simd"]), counted(cpu["cores"].get<int>(), "core"),
             format_bytes(cpu["memory_bytes"]));
  if (found["gpus"].empty()) fmt::print("gpu:     {}\n", found["cuda"].is_null() ? "not in this build" : "none found");
  for (const Json& gpu : found["gpus"])
    fmt::print("gpu:     {}, sm_{}, {}\n", text(gpu["name"]), text(gpu["capability"]),
               format_bytes(gpu["memory_bytes"]));
  fmt::print("kernels: {}\n", text(found["kernels"]));
  for (const Json& check : found["checks"]) {
    fmt::print("  {:<24}{}\n", text(check["kernel"]),
               check["failure"].is_null()
                   ? fmt::format("matches the reference implementation: off by {:.1e}, of {:.1e} allowed",
                                 check["error"].get<double>(), check["tolerance"].get<double>())
                   : "the reference implementation is used: " + text(check["failure"]));
  }
}

}  // namespace

int doctor_command(Arguments arguments) {
  workflows::Compute compute;
  bool json = false;
  Options options = {{.name = "json", .target = &json, .help = "Print the result as JSON"}};
  compute.declare(options);
  const Usage usage{"doctor", "Shows the build, the devices, and the kernels that would train an adapter here.",
                    "graft doctor --device cuda"};
  if (!parse_options(usage, options, arguments)) return 0;
  const Json found = examine(compute);
  json ? fmt::print("{}\n", found.dump()) : print(found);
  return 0;
}

}  // namespace graft::cli
