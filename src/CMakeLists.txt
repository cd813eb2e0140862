# Each folder depends only on folders above it.
add_subdirectory(base)
if(NOT GRAFT_CORE_ONLY)
  add_subdirectory(net)
  add_subdirectory(options)
  add_subdirectory(kernels/cpu)
  add_subdirectory(text/tokenizer)
  add_subdirectory(text/chat)
  add_subdirectory(text/grammar)
  add_subdirectory(hub)
  add_subdirectory(data)
  add_subdirectory(jobs)
  add_subdirectory(report)
  add_subdirectory(tracking)
endif()

# Otherwise a LibTorch for CUDA builds and runs a program to find the GPUs, for flags that nothing here uses.
set(TORCH_CUDA_ARCH_LIST 8.0)
find_package(Torch REQUIRED GLOBAL)
find_package(OpenMP REQUIRED COMPONENTS CXX GLOBAL)
if(GRAFT_CORE_ONLY)
  # The PyTorch wheel exports its own copy of std::filesystem, whose remove_all crashes. So the real one loads first.
  target_link_options(torch INTERFACE LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state)
endif()

# From here on the code only calls ATen and the kernels, so it runs no slower for this, and compiles much faster.
add_compile_options($<$<CONFIG:Release>:-O1>)
add_subdirectory(kernels/cuda EXCLUDE_FROM_ALL)
add_subdirectory(parallel)

# The engine. It takes token ids, and needs only LibTorch and header-only libraries.
graft_library(graft_core
  SOURCES ops/autograd.cpp ops/backend.cpp ops/experts.cpp ops/recurrent.cpp ops/serving.cpp ops/weight.cpp
          formats/bitsandbytes.cpp formats/lora_config.cpp formats/path_pattern.cpp formats/peft.cpp
          formats/model_weights.cpp formats/pickle.cpp formats/safetensors.cpp formats/torch_load.cpp
          formats/scaled_weights.cpp formats/weights_file.cpp formats/zip_directory.cpp
  SOURCES model/batch.cpp model/partition.cpp model/rope_table.cpp model/layers/block_loader.cpp
          model/layers/decoder.cpp model/layers/linear.cpp model/layers/norm.cpp model/layers/pass.cpp
          model/layers/stage.cpp model/layers/vocabulary.cpp model/schedule/schedule.cpp model/schedule/stage_run.cpp
          model/mixers/attention.cpp model/mixers/attention_steps.cpp model/mixers/delta_rule.cpp
          model/mixers/experts.cpp model/mixers/latent_attention.cpp model/mixers/mamba.cpp model/mixers/mlp.cpp
          model/mixers/parallel.cpp model/mixers/per_layer_inputs.cpp model/mixers/router.cpp
          model/mixers/short_convolution.cpp
  SOURCES model/rope.cpp model/families/block.cpp model/families/common.cpp model/families/deepseek.cpp
          model/families/families.cpp model/families/gemma.cpp model/families/gemma4.cpp model/families/glm.cpp
          model/families/gpt2.cpp model/families/gpt_oss.cpp model/families/granite.cpp model/families/lfm2.cpp
          model/families/llama.cpp model/families/mamba_hybrids.cpp model/families/mistral.cpp
          model/families/mixtures.cpp model/families/multimodal.cpp model/families/muse_glimmer.cpp
          model/families/olmo3.cpp model/families/phi3.cpp model/families/quantized.cpp model/families/qwen.cpp
          model/families/qwen3_5.cpp
  SOURCES model/random_matrices.cpp model/adapters/dora.cpp model/adapters/joining.cpp model/adapters/loading.cpp
          model/adapters/merging.cpp model/adapters/new_tokens.cpp model/adapters/packing.cpp model/adapters/saving.cpp
          model/adapters/sites.cpp model/adapters/starting.cpp model/weights/expert_stacks.cpp model/weights/identity.cpp
          model/weights/initialization.cpp model/weights/loading.cpp model/weights/placing.cpp
          model/weights/quantization.cpp model/weights/rounding.cpp model/weights/sharding.cpp model/weights/source.cpp
          model/sharded/fully_sharded.cpp model/sharded/unit_walk.cpp
  SOURCES train/checkpoints.cpp train/evaluation.cpp train/loop.cpp train/step.cpp train/trainer.cpp train/verdict.cpp
          train/memory/estimate.cpp train/memory/plan.cpp train/objectives/load_balancing.cpp
          train/objectives/objective.cpp train/optim/flat_parameters.cpp train/optim/megatron_schedule.cpp
          train/optim/optimizer.cpp
  SOURCES train/objectives/answer_sums.cpp train/objectives/distillation.cpp train/objectives/grpo.cpp
          train/objectives/kto.cpp train/objectives/pairs.cpp
  SOURCES infer/adapter_files.cpp infer/adapter_pool.cpp infer/channel.cpp infer/engine.cpp infer/generator.cpp
          infer/model.cpp infer/page_pool.cpp infer/sampler.cpp infer/scheduler.cpp infer/state_pool.cpp
  PUBLIC graft_base graft_parallel torch OpenMP::OpenMP_CXX)
add_subdirectory(ops/cuda)

# The part of the training workflow that needs only the engine, so that the check on a GPU can run it too.
graft_library(graft_execute
  SOURCES workflows/run/execute.cpp workflows/run/memory.cpp workflows/run/summary.cpp
  PUBLIC graft_core
  PRIVATE graft_cuda)

if(NOT GRAFT_CORE_ONLY)
  graft_library(graft_cpu_ops
    SOURCES ops/cpu/attention.cpp ops/cpu/backend.cpp ops/cpu/head_loss.cpp ops/cpu/linear.cpp ops/cpu/rowwise.cpp
            ops/cpu/experts.cpp ops/cpu/precision.cpp ops/cpu/recurrent.cpp ops/cpu/serving.cpp
    PUBLIC graft_core graft_cpu_kernels)
  add_subdirectory(export)
  add_subdirectory(import)
  add_subdirectory(server)
  add_subdirectory(workflows)
  add_subdirectory(frontends)
  add_subdirectory(cli)
endif()
