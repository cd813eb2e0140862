#!/usr/bin/env bash
# Builds with a sanitizer, and runs tests on that build. A report fails the run, even if its test passed.
# Usage: sanitize.sh address|thread [PYTEST-ARGUMENTS...]      (with arguments, only that pytest run)
set -euo pipefail
cd "$(dirname "$0")/.."

kind=$1
shift
build=build/$kind
reports=$PWD/$build/reports
in_build() { scripts/with-env.sh build "$@"; }

if [ "$kind" = address ]; then
  targets=(graft tune graft_demo graft_tests) programs=. files=(tests) workers=2 pin=()
else
  targets=(graft core_test) programs=core_test files=(tests/server tests/parity/test_serving.py) workers=0
  # ThreadSanitizer can't see OpenMP's barriers. With one core Graft starts no OpenMP threads, and all of its own.
  pin=(taskset --cpu-list "$(grep -Po 'Cpus_allowed_list:\s*\K\d+' /proc/self/status)")
fi
in_build cmake --preset "$kind" --log-level=ERROR
in_build cmake --build "$build" --parallel "${JOBS:-$(nproc)}" --target "${targets[@]}"

rm -rf "$reports" && mkdir "$reports"
# UBSan can't write to a file beside ASan, so it aborts, and ASan reports that.
export UBSAN_OPTIONS=print_stacktrace=1:abort_on_error=1
export ASAN_OPTIONS=log_path=$reports/address:handle_abort=1
export TSAN_OPTIONS=log_path=$reports/thread:ignore_noninstrumented_modules=1
export GRAFT_BUILD=$PWD/$build CUDA_VISIBLE_DEVICES= OMP_WAIT_POLICY=passive

status=0
if [ $# = 0 ]; then
  "${pin[@]}" scripts/with-env.sh build ctest --test-dir "$build" --tests-regex "$programs" --output-on-failure || status=1
  set -- "${files[@]}"
fi
"${pin[@]}" scripts/with-env.sh test pytest --numprocesses "$workers" --dist loadfile -m "not unsanitized and not slow" "$@" || status=1
if grep --recursive --no-filename SUMMARY "$reports" | sort | uniq --count | grep .; then
  echo "The reports are in $reports" >&2
  status=1
fi
exit $status
