# The outside tools that Graft is compared with, and the linters. Only `make test`, `lint` and `bench` create it.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch=2.13=cpu_mkl*
  - gxx_linux-64=14 # torch.compile, in the benchmark's peer
  - transformers=5.17
  - tokenizers
  - accelerate
  - jinja2=3.1
  - pyarrow
  - pyyaml
  - pytest
  - clang-format=22
  - clang-tools=22
  - clang=22 # its headers, which clang-tidy needs
  - ruff
  - mypy
  - pip
  - pip:
      - peft==0.21.3
      - bitsandbytes==0.50.2
