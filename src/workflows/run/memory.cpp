#include "workflows/run/memory.h"

#include <malloc.h>

#include "base/system.h"
#include "ops/cuda/device.h"

namespace graft::workflows {
namespace {

train::Workload completed(train::Workload workload, const Plan& plan, parallel::Groups groups) {
  const RunSpec& spec = plan.spec;
  const ModelToTrain& model = plan.model;
  workload.full = !model.peft;
  workload.quantized = model.quantized;
  workload.keeps_best = plan.loop.patience > 0;
  if (const std::optional<ModelToConsult>& consulted = plan.consulted; consulted && consulted->decoder) {
    workload.frozen_decoder = &*consulted->decoder;
    workload.frozen_adapter = &consulted->adapter;
    workload.frozen_is_quantized = consulted->quantized;
  } else if (consulted) {
    workload.keeps_starting_adapter = !consulted->adapter_is_new;
  }
  workload.sampled_sequences = kernels::ceil_div(workload.sampled_sequences, groups.data.size());
  workload.sampled_tokens /= groups.data.size();
  workload.reference_kernels = spec.compute.kernels == "reference";
  // Frozen weights aren't repacked for the kernels if they are in NF4, which the user chose to save memory, or under
  // `tune`, which needs the stored weights to merge them at each epoch's end.
  if (model.peft && !model.quantized && !spec.state_only) workload.prepared_bytes = plan.backend->prepared_bytes();
  const at::Device device = plan.backend->device();
  workload.on_gpu |= device.is_cuda();
  workload.gpu_lacks_flash = device.is_cuda() && !ops::cuda::gpus().at(device.index()).has_bf16();
  workload.half_precision = workload.on_gpu ? spec.compute.is_half() : spec.compute.imitates_half;
  workload.threads = static_cast<int>(max_over_ranks(spec.compute.thread_count(), groups.all));
  workload.tensor_ranks = groups.tensor.size();
  workload.data_ranks = groups.data.size();
  workload.shards_optimizer = plan.trainer.shards_optimizer;
  workload.fully_sharded = plan.shards_over(groups) != nullptr;
  workload.batches_at_once = plan.trainer.overlap.batches ? 2 : 1;
  workload.step_tokens /= groups.data.size() * workload.batches_at_once;
  workload.process_bytes += max_over_ranks(resident_memory(), groups.all);
  return workload;
}

// NCCL takes its buffers when it connects, outside LibTorch's allocator. So it connects before the free memory is
// measured, and the allocator's cache must then leave some room for the libraries.
void reserve_gpu_memory(at::Device gpu, parallel::Groups groups) {
  for (const parallel::Group* group : {&groups.tensor, &groups.data}) group->all_reduce(at::zeros({1}, gpu));
  ops::cuda::limit_allocator(gpu);
}

int64_t available_memory(at::Device device, const parallel::Launch& launch) {
  return device.is_cuda() ? ops::cuda::memory_of(device).free : usable_memory() / launch.local_size;
}

}  // namespace

void plan_memory(Plan& plan, const Host& host, const MemoryRequest& request) {
  const parallel::Groups groups = host.groups;
  malloc_trim(0);  // The tokenizer and the readers' buffers have been freed, and must not count as resident.
  const train::Workload workload = completed(request.workload, plan, groups);
  if (plan.backend->device().is_cuda()) reserve_gpu_memory(plan.backend->device(), groups);
  const int64_t own_budget =
      request.budget_bytes ? *request.budget_bytes : available_memory(plan.backend->device(), host.launch);
  plan.memory_budget = min_over_ranks(own_budget, groups.all);

  // A resumed run keeps its plan, and so its rounding, unless the layout has changed.
  Json layout = {groups.all.size(), groups.tensor.size(), workload.optimizer_ranks(), workload.batches_at_once};
  if (workload.on_gpu) layout.push_back("gpu");
  if (workload.fully_sharded) layout.push_back("fully sharded");
  train::FixedChoices fixed{request.micro_batch_tokens, plan.spec.recompute_blocks};
  const std::optional<train::Checkpoint>& checkpoint = plan.start.checkpoint;
  if (const Json earlier = checkpoint ? checkpoint->state.at("run").at("plan") : Json::object();
      earlier.value("layout", Json()) == layout) {
    fixed = {fixed.micro_batch_tokens.value_or(earlier.at("micro_batch_tokens").get<int64_t>()),
             fixed.recomputed_blocks.value_or(earlier.at("recomputed_blocks").get<int64_t>()),
             earlier.value("cache_bytes", int64_t{0})};
  }
  plan.memory = train::plan_memory(plan.model.decoder, plan.model.adapter, workload, plan.memory_budget, fixed);
  plan.trainer.micro_batch_tokens = plan.memory.micro_batch_tokens;
  plan.trainer.recomputed_blocks = plan.memory.recomputed_blocks;
  plan.identity["plan"] = {{"micro_batch_tokens", plan.memory.micro_batch_tokens},
                           {"recomputed_blocks", plan.memory.recomputed_blocks},
                           {"cache_bytes", plan.memory.cache_bytes},
                           {"layout", layout}};
}

}  // namespace graft::workflows
