# What `make package` and `make package-check` run.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12 # The oldest for which nanobind can keep to the stable ABI, so the wheel serves every later one too.
  - pip
  - rattler-build
  - patchelf
  - pyyaml
  - pyelftools
  - wheel
  - pytest
  - strace
  - bash-completion
