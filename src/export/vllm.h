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
  bool differs = false;               // The conversion changed the source's adapter.
  std::vector<std::string> warnings;  // What vLLM 0.12.0 lacks for this family, though a later release may have it.
};

// Throws an InputError if the adapter can't be expressed. Without a `type`, no value is rounded.
VllmAdapter convert_for_vllm(const Source& source, VllmRelease release, std::optional<at::ScalarType> type = {});

// Checks before training. What would be a warning after training is an error here, since no work is lost yet.
void check_for_vllm(const Source& source, VllmRelease release);

// Returns the flags that `vllm serve` needs to take a converted adapter, besides its name.
std::vector<std::string> vllm_flags(const formats::PeftAdapter& adapter);

}  // namespace graft::exporting
