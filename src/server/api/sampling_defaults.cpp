#include "server/api/sampling_defaults.h"

#include <algorithm>

#include "base/settings.h"
#include "base/spelling.h"

namespace graft::server {

void SamplingDefaults::update_from(const fs::path& folder) {
  const fs::path path = folder / "generation_config.json";
  if (folder.empty() || !fs::exists(path)) return;
  const auto file = graft::Settings::read(path);
  // The ranges are those of a request's parameters.
  const auto number = [&](const char* key, double otherwise, double least, double most) {
    const double value = file.get(key, otherwise);
    file.require(
        value >= least && value <= most, key,
        fmt::format("from {} to {}; correct it, or serve with {}", least, most, spell("generation-config", "vllm")));
    return value;
  };
  sampling.temperature = number("temperature", sampling.temperature, 0, 100);
  sampling.top_p = number("top_p", sampling.top_p, 0, 1);
  sampling.min_p = number("min_p", sampling.min_p, 0, 1);
  sampling.repetition_penalty = number("repetition_penalty", sampling.repetition_penalty, 0.01, 100);
  const double top_k = number("top_k", static_cast<double>(sampling.top_k), -1, INT32_MAX);
  sampling.top_k = std::max<int64_t>(0, static_cast<int64_t>(top_k));
  if (file.has("max_new_tokens")) max_tokens = static_cast<int64_t>(number("max_new_tokens", 0, 1, INT32_MAX));
}

}  // namespace graft::server
