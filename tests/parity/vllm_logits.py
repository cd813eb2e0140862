"""Run by a Python that has vLLM: the logits of vLLM's own model and LoRA layers, for each `vllm serve` command.

The wheel's kernels need a GPU, so this builds the model on the CPU, in fp32, with plain attention in place of vLLM's.
"""

import functools
import inspect
import json
import sys
from pathlib import Path

import torch
import vllm.platforms
from safetensors.torch import save_file
from vllm.platforms.cpu import CpuPlatform

vllm.platforms.current_platform = CpuPlatform()  # This must come before any other module imports it.

from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs, FlexibleArgumentParser  # noqa: E402
from vllm.lora.layers import LoRAMapping  # noqa: E402
from vllm.lora.request import LoRARequest  # noqa: E402
from vllm.lora.worker_manager import WorkerLoRAManager  # noqa: E402
from vllm.model_executor.model_loader import get_model  # noqa: E402


def call(function, **offered):
    """Calls `function` with those of the offered arguments that this release of vLLM takes."""
    return function(**{name: offered[name] for name in inspect.signature(function).parameters if name in offered})


def attend(layer, query, key, value):
    heads = [each.unflatten(1, (-1, layer.head_size)).transpose(0, 1) for each in (query, key, value)]
    mixed = torch.nn.functional.scaled_dot_product_attention(
        *heads, is_causal=True, scale=layer.impl.scale, enable_gqa=True
    )
    return mixed.transpose(0, 1).flatten(1)


def configuration(serve):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--lora-modules")
    on_cpu = ["--dtype", "float32", "--enforce-eager", "--compilation-config", '{"custom_ops": ["none"]}']
    arguments = parser.parse_args(["--model", *serve[2:], *on_cpu])
    return EngineArgs.from_cli_args(arguments).create_engine_config(), arguments.lora_modules.partition("=")[2]


def logits(config, adapter, ids):
    model = get_model(vllm_config=config)
    for layer in model.modules():
        if type(layer).__name__ == "Attention":
            layer.forward = functools.partial(attend, layer)
    tables = {name: getattr(model, name, None) for name in ("embedding_modules", "embedding_padding_modules")}
    manager = call(WorkerLoRAManager, vllm_config=config, device=torch.device("cpu"), **tables)
    model = call(manager.create_lora_manager, model=model, vllm_config=config)
    ones = (1,) * len(ids)
    manager.set_active_adapters({LoRARequest("tuned", 1, adapter)}, LoRAMapping(ones, ones, is_prefill=True))
    return model.compute_logits(model(torch.tensor(ids), torch.arange(len(ids))))


@torch.inference_mode()
def main(folder):
    results = {}
    for name, job in json.loads((folder / "jobs.json").read_text()).items():
        config, adapter = configuration(job["serve"])
        with set_current_vllm_config(config):
            if not distributed.model_parallel_is_initialized():
                distributed.init_distributed_environment(1, 0, (folder / "store").as_uri(), 0, "gloo")
                distributed.initialize_model_parallel()
            results[name] = logits(config, adapter, job["ids"]).contiguous()
    save_file(results, folder / "logits.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
