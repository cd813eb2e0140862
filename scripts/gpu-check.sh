#!/usr/bin/env bash
# Builds the core against the PyTorch wheel of $PYTHON, tests it on a GPU and benchmarks it. See docs/gpu.md.
# Usage: gpu-check.sh cuda|cpu KIT [OPTIONS OF bench/gpu.py]. $PARTS may name some of the parts below.
set -uo pipefail
cd "$(dirname "$0")/.." || exit

device=$1 kit=$PWD/$2
shift 2
bench_options=("$@")
python=${PYTHON:-python3}
jobs=${JOBS:-$(nproc)}
build=build/gpu-check
results=${OUT:-$build/results}
all_parts="build kernels gradients small large profile"
parts=${PARTS:-$all_parts}
seconds_for_a_part=450

refuse() {
  echo "gpu-check: $*" >&2
  exit 2
}
ask() { "$python" -c "import torch; print($1)"; }
in_time() {
  timeout --kill-after 10 $seconds_for_a_part "$@"
  local status=$?
  [ $status != 124 ] || echo "Stopped after $seconds_for_a_part s."
  return $status
}

# This part needs no GPU, so a machine with the same wheel can run it beforehand.
part_build() {
  local options=(-DGRAFT_CUDA=OFF)
  if [ "$cuda" != None ]; then
    PATH=$PATH:/usr/local/cuda/bin
    command -v nvcc >/dev/null || refuse "PyTorch $version is for CUDA $cuda, so it needs that toolkit's nvcc on PATH"
    local architecture=${ARCHITECTURE:-90}
    [ "$has_gpu" != True ] || architecture=$(ask '"%d%d" % torch.cuda.get_device_capability()')
    options=(-DGRAFT_CUDA=ON "-DGRAFT_CUDA_ARCHITECTURES=$architecture")
  fi
  # One OpenMP for the process: the wheel's, if it brings one.
  local openmp=${torch%/share/cmake}/lib/libgomp.so.1
  [ ! -e "$openmp" ] || options+=("-DOpenMP_gomp_LIBRARY=$openmp")

  [ -d "$kit" ] || echo "There is no $kit, so fmt, nlohmann_json, xxHash and GoogleTest must be installed here."
  # The kit's GoogleTest finds the rest of its C++ library when it runs.
  cmake -S . -B $build -G Ninja --log-level=ERROR -DCMAKE_BUILD_TYPE=Release -DGRAFT_CORE_ONLY=ON "${options[@]}" \
    "-DCMAKE_PREFIX_PATH=$torch;$kit" -DCMAKE_EXE_LINKER_FLAGS=-Wl,--allow-shlib-undefined ||
    refuse "CMake failed. If it lacks a library, run \`make gpu-kit\` on a machine with a network, and copy $kit here"
  cmake --build $build --parallel "$jobs" --target graft_tests -- -k 0
}

part_kernels() { in_time ctest --test-dir $build --output-on-failure --parallel "$jobs"; }

part_gradients() {
  "$python" -c "import pytest, transformers, peft" || return
  in_time "$python" -m pytest -q --tb=short tests/parity/test_device.py
}

bench() { in_time "$python" bench/gpu.py --build $build --device "$device" "$@" "${bench_options[@]}"; }
part_small() { bench --models Qwen3-0.6B; }
part_large() { bench --models Qwen3-8B; }
part_profile() { bench --models Qwen3-0.6B Qwen3-8B --methods lora --profile "$results"; }

[[ $device =~ ^(cuda|cpu)$ ]] || refuse "DEVICE is '$device', but must be cuda or cpu"
for part in $parts; do
  [[ " $all_parts " = *" $part "* ]] || refuse "PARTS names '$part', but the parts are: $all_parts"
done
for tool in cmake ninja; do command -v $tool >/dev/null || refuse "$tool is not on PATH"; done
facts=$(ask 'torch.__version__, torch.version.cuda, torch.cuda.is_available(), torch.utils.cmake_prefix_path') ||
  refuse "$python has no PyTorch; name one that has, with PYTHON=..."
read -r version cuda has_gpu torch <<<"$facts"
if [ "$device" = cuda ] && [ "$has_gpu" != True ] && [ "$parts" != build ]; then
  refuse "PyTorch $version sees no GPU; \`make gpu-check DEVICE=cpu\` rehearses without one"
fi

export GRAFT_DEVICE=$device GRAFT_BUILD=$build PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
[ "$device" = cuda ] || export CUDA_VISIBLE_DEVICES=
mkdir -p "$results"
outcomes=() status=0
for part in $parts; do
  began=$SECONDS outcome=passed
  printf '\n== %s, with PyTorch %s on %s\n' "$part" "$version" "$device" | tee -a "$results/log.txt"
  "part_$part" 2>&1 | tee -a "$results/log.txt" || outcome=FAILED status=1
  outcomes+=("$part: $outcome in $((SECONDS - began)) s")
done
echo
printf '%s\n' "${outcomes[@]}" | tee -a "$results/log.txt"
echo "The log and any profiles are in $results."
exit $status
