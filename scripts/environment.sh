#!/usr/bin/env bash
# Prints the prefix of a conda-forge environment, creating it first if need be.
# Usage: environment.sh NAME [--where]      (--where: only print the prefix)
set -euo pipefail

name=$1
root=$(cd "$(dirname "$0")/.." && pwd)
cache=${GRAFT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/graft}

sha256() { sha256sum | cut -d' ' -f1; }

# cuda.yml lists only what it changes in build.yml.
listing() {
  [ "$name" = cuda ] || { cat "$root/env/$name.yml"; return; }
  local changes replaced
  changes=$(grep '^  - ' "$root/env/cuda.yml")
  replaced=$(grep -o '^  - [a-z0-9_-]*' <<<"$changes" | paste -sd'|')
  grep -Ev "^($replaced)([<=> ]|$)" "$root/env/build.yml"
  echo "$changes"
}

# That, with the packages whose names depend on the processor respelt.
specification() {
  if [ "$(uname -m)" = aarch64 ]; then
    listing | sed 's/_linux-64/_linux-aarch64/; s/cpu_mkl/cpu_generic/'
  else
    listing
  fi
}

fetch_micromamba() {
  local version=2.9.0-0 platform checksum
  local target=$cache/micromamba-$version
  case $(uname -sm) in
    "Linux x86_64") platform=linux-64 checksum=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3 ;;
    "Linux aarch64") platform=linux-aarch64 checksum=9f93b974adcb4d166996af969b6cd371287d1a3e52733704727884d9b74cb7a7 ;;
    *) return 1 ;;
  esac
  if [ ! -x "$target" ]; then
    echo "Fetching micromamba $version" >&2
    curl -fsSL --retry 3 -o "$target.part" \
      "https://github.com/mamba-org/micromamba-releases/releases/download/$version/micromamba-$platform" || return 1
    if [ "$(sha256 <"$target.part")" != "$checksum" ]; then
      echo "The micromamba download does not have the expected checksum." >&2
      return 1
    fi
    chmod +x "$target.part" && mv "$target.part" "$target"
  fi
  echo "$target"
}

# A package's licence texts stay in conda's package cache, which users clean. So an environment whose code is shipped
# keeps a copy, for cmake/InstallLicenses.cmake.
keep_licenses() {
  local record package partial=$prefix/licenses.partial
  rm -rf "$partial" && mkdir "$partial"
  for record in "$prefix"/conda-meta/*.json; do
    package=$(sed -n 's/.*"extracted_package_dir": *"\([^"]*\)".*/\1/p' "$record")
    [ ! -d "$package/info/licenses" ] || cp -RL "$package/info/licenses" "$partial/$(basename "$record" .json)"
  done
  mv "$partial" "$prefix/licenses"
}

prefix=$cache/$name-$(specification | grep -v '^#' | sha256 | cut -c1-12)

if [ "${2:-}" != --where ] && [ ! -e "$prefix/.complete" ]; then
  mkdir -p "$cache"
  exec 9>"$prefix.lock"
  flock 9
  if [ ! -e "$prefix/.complete" ]; then
    if ! tool=$(command -v micromamba || command -v mamba || command -v conda || fetch_micromamba); then
      echo "Graft takes its compiler and libraries from conda-forge. Install micromamba" \
        "(https://mamba.readthedocs.io), mamba or conda, then run make again." >&2
      exit 1
    fi
    echo "Creating the $name environment in $prefix (once; a few minutes)" >&2
    rm -rf "$prefix"
    specification >"$prefix.yml"
    # So that it can be built on a machine that has no driver, such as a cluster's login node.
    [ "$name" != cuda ] || export CONDA_OVERRIDE_CUDA=12.9
    [ "$name" != arm-libraries ] || export CONDA_SUBDIR=linux-aarch64
    "$tool" env create --yes --prefix "$prefix" --file "$prefix.yml" >&2
    touch "$prefix/.complete"
  fi
fi
if [ "${2:-}" != --where ] && [[ $name =~ ^(build|cuda|client)$ ]] && [ ! -d "$prefix/licenses" ]; then
  exec 9>"$prefix.lock"
  flock 9
  [ -d "$prefix/licenses" ] || keep_licenses
fi
echo "$prefix"
