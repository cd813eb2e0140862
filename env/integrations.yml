# The trackers and the server that slow tests check Graft's output with. Only `make test-all` creates it.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - mlflow=3
  - wandb
  - ollama=0.24=cpu*
