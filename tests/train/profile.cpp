#include "train/profile.h"

#include <torch/csrc/autograd/profiler_kineto.h>

namespace graft {

void start_profile(bool on_gpu) {
  using namespace torch::profiler::impl;
  const ProfilerConfig config(ProfilerState::KINETO);
  std::set<ActivityType> activities = {ActivityType::CPU};
  if (on_gpu) activities.insert(ActivityType::CUDA);
  torch::autograd::profiler::prepareProfiler(config, activities);
  torch::autograd::profiler::enableProfiler(config, activities);
}

void stop_profile(const std::string& trace_file) { torch::autograd::profiler::disableProfiler()->save(trace_file); }

}  // namespace graft
