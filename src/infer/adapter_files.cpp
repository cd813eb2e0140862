#include "infer/adapter_files.h"

#include <fmt/ranges.h>

#include "base/checksum.h"
#include "base/spelling.h"

namespace graft::infer {
namespace {

void check_limits(const formats::PeftAdapter& adapter, const AdapterLimits& limits) {
  for (const auto& [module, tensors] : formats::modules_of(adapter)) {
    if (!limits.allows_bias && (tensors.bias.defined() || tensors.lora_bias.defined()))
      throw InputError("Adapter bias cannot be used for {} without {}.", module, spell("enable-lora-bias"));
    if (const int64_t rank = adapter.config.rank_of(module); tensors.a.defined() && rank > limits.rank.value_or(rank))
      throw InputError("LoRA rank {} is greater than max_lora_rank {}.", rank, limits.rank.value_or(rank));
  }
}

}  // namespace

AdapterFiles read_adapter_files(const fs::path& folder, const AdapterLimits& limits) {
  AdapterFiles files{formats::read_peft_adapter(folder)};
  check_limits(files.adapter, limits);
  uint64_t hash = checksum(read_file(formats::adapter_files_in(folder) / "adapter_config.json"));
  const auto take = [&](const std::string& name, const Tensor& tensor) {
    if (!tensor.defined()) return;
    hash = checksum(fmt::format("{} {} {}", name, tensor.sizes().vec(), c10::toString(tensor.scalar_type())), hash);
    hash = checksum({static_cast<const char*>(tensor.data_ptr()), tensor.nbytes()}, hash);
  };
  for (auto& [name, tensor] : files.adapter.tensors) take(name, tensor);
  take("input", files.adapter.new_input_rows);
  take("output", files.adapter.new_output_rows);
  files.fingerprint = std::max<uint64_t>(hash, 1);
  return files;
}

}  // namespace graft::infer
