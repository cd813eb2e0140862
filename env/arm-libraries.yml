# What `make arm-check` links the kernels with. These packages are for aarch64, whatever this machine is.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libhwy=1.3
  - nlohmann_json=3.12
  - fmt=12
