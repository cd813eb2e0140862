// PyTorch's profiler, which sees every CUDA kernel of the process. Its header is slow to compile.
#pragma once

#include <string>

namespace graft {

void start_profile(bool on_gpu);
void stop_profile(const std::string& trace_file);  // Writes a trace for Perfetto or Chrome.

}  // namespace graft
