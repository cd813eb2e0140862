// Adapters as vLLM reads them. What is written means the same to vLLM, to PEFT and to Graft, so converting it again
// changes nothing.
#pragma once

#include "export/source.h"

namespace graft::exporting {

enum class VllmRelease {
  k011,  // 0.11.0, the last with biases and new tokens.
  k012,  // 0.12.0 and later.
};

struct VllmAdapter {
  formats::PeftAdapter adapter;
  bool differs = false;               // From the source.
  std::vector<std::string> warnings;  // Of what vLLM 0.12.0 lacks for this family, and a later release may have.
};

// Throws an InputError if the adapter can't be expressed. Without a `type`, no value is rounded.
VllmAdapter convert_for_vllm(const Source& source, VllmRelease release, std::optional<at::ScalarType> type = {});

// Before training. What would be a warning afterwards is refused, while that costs nothing.
void check_for_vllm(const Source& source, VllmRelease release);

// What `vllm serve` needs to take a converted adapter, besides its name.
std::vector<std::string> vllm_flags(const formats::PeftAdapter& adapter);

}  // namespace graft::exporting
