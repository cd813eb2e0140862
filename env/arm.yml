# What `make arm-check` runs on this machine: a cross compiler of build.yml's version, and an emulator.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_impl_linux-aarch64=14
  - qemu-execve-aarch64=10
  - cmake>=3.28
  - ninja
  - ccache
  - xxhash=0.8 # Only its header is used.
