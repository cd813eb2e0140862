#!/usr/bin/env bash
# Builds the CPU kernels for aarch64, and runs their tests under QEMU, on processors with and without the dot product.
# Usage: with-env.sh arm arm-check.sh      (or `make arm-check`)
set -euo pipefail
cd "$(dirname "$0")/.."

build=build/arm
program=$build/tests/bin/kernels_test
tools=$(scripts/environment.sh arm)
libraries=$(scripts/environment.sh arm-libraries)

fail() {
  echo "arm-check: $*" >&2
  exit 1
}

# GoogleTest is built from Debian's package of its source.
googletest=${GOOGLETEST_SOURCE:-/usr/src/googletest}
if [ ! -e "$googletest/CMakeLists.txt" ]; then
  if [ -n "${GOOGLETEST_SOURCE:-}" ] || ! command -v apt-get >/dev/null; then
    fail "$googletest doesn't hold GoogleTest's source. Set GOOGLETEST_SOURCE to a folder that does."
  fi
  echo "Installing the package googletest with apt-get" >&2
  as_root=$([ "$(id -u)" = 0 ] || echo sudo)
  $as_root apt-get update -qq
  $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends googletest
fi

# A changed environment has a new prefix, and CMake must forget what it found in the old one.
if [ "$tools $libraries $googletest" != "$(cat $build/environment 2>/dev/null)" ]; then
  rm -rf $build
  cmake --preset arm --log-level=ERROR -Wno-deprecated -DCMAKE_PREFIX_PATH="$libraries" \
    -DGRAFT_GOOGLETEST_SOURCE="$googletest"
  echo "$tools $libraries $googletest" >$build/environment
fi
cmake --build $build --parallel "${JOBS:-$(nproc)}" --target kernels_test

emulate() { qemu-execve-aarch64 -L "$tools/aarch64-conda-linux-gnu/sysroot" "$@"; }

# Reads disassembly, in which a line that matches $1 names the function of the lines below it. Prints the functions that
# hold an SDOT, and how many each has.
functions_with_sdot() {
  aarch64-conda-linux-gnu-c++filt | awk -v heading="$1" '$0 ~ heading { name = $0 } /[ \t]sdot[ \t]/ { print name }' |
    sed -E 's/graft::kernels::cpu::(N_\w+::)?//g' | sort | uniq --count
}

echo "== Functions that hold SDOT"
aarch64-conda-linux-gnu-objdump --disassemble $program | functions_with_sdot '^[0-9a-f]+ <' | grep _tile ||
  fail "no tile holds an SDOT instruction."

# Each processor, and what the kernels must find on it. Neoverse N1 is Graviton2 and Ampere Altra. Neoverse V1 is
# Graviton3, which adds bf16 and SVE. Cortex-A72 is the first Graviton, on which an SDOT would end the program.
for processor_and_target in cortex-a72:NEON neoverse-n1:NEON_DOTPROD neoverse-v1:NEON_DOTPROD; do
  processor=${processor_and_target%:*} target=${processor_and_target#*:}
  echo "== $processor"
  # QEMU logs each block of instructions when it first reaches it.
  log=$build/$processor.log
  GRAFT_EXPECTED_SIMD=$target emulate -cpu "$processor" -d in_asm -D "$log" $program --gtest_brief=1
  if [ "$target" = NEON_DOTPROD ]; then
    echo "Functions in which SDOT ran:"
    functions_with_sdot '^IN:' <"$log" | grep _tile || fail "no tile ran an SDOT instruction on $processor."
  fi
  rm "$log"
done
echo "The kernels pass on all three processors."
