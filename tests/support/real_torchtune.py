"""Runs in a process of its own, with torchtune on its path: see Torchtune in torchtune_harness.py."""

import argparse
import json
import os
import runpy
import sys
import traceback
from pathlib import Path
from unittest import mock

import torch
import torchtune
from omegaconf import OmegaConf
from torchtune._cli.tune import main as tune
from torchtune._recipe_registry import get_all_recipes
from torchtune.config._utils import _merge_yaml_and_cli_args
from torchtune.data import truncate
from torchtune.models import llama3_2, qwen2, qwen2_5
from torchtune.modules.peft import get_merged_lora_ckpt

RECIPES = Path(torchtune.__file__).parents[1] / "recipes"


def truncate_only_what_is_too_long(tokens, limit, *arguments, **settings):
    """Patches torchtune, which also masks the last token of a row that fits. For Qwen that is the stop token, which
    Graft trains on."""
    return truncate(tokens, limit, *arguments, **settings) if len(tokens) > limit else tokens


def built_in_configs():
    """Returns the path of each built-in config, by recipe and then by name."""
    return {r.name: {c.name: str(RECIPES / "configs" / c.file_path) for c in r.configs} for r in get_all_recipes()}


def merged(text, overrides):
    given = argparse.Namespace(**OmegaConf.to_container(OmegaConf.create(text), resolve=False))
    return _merge_yaml_and_cli_args(given, overrides)


def resolve(cases):
    """Returns the resolved config for each YAML text and its overrides, or None if torchtune rejects it."""

    def one(text, overrides):
        try:
            return OmegaConf.to_container(merged(text, overrides), resolve=True)
        except Exception:
            return None

    return [one(*case) for case in cases]


def batches(name, overrides, ranks):
    """Returns each epoch's batches from the recipe's own loader, with all ranks' batches of a step joined."""
    path = next(configs[name] for configs in built_in_configs().values() if name in configs)
    config = merged(Path(path).read_text(), overrides)
    kind = runpy.run_path(RECIPES / "lora_finetune_distributed.py")["LoRAFinetuneRecipeDistributed"]
    recipe = mock.Mock(world_size=ranks, _tokenizer=torchtune.config.instantiate(config.tokenizer))
    recipe._loss_fn.ignore_index = -100
    loaders = []
    for recipe.rank in range(ranks):
        collate = "torchtune.data.padded_collate_sft"
        loaders.append(kind._setup_data(recipe, config.dataset, config.shuffle, config.batch_size, collate))
    data = loaders[0].dataset
    samples = [{key: list(map(int, values)) for key, values in data[i].items()} for i in range(len(data))]
    epochs = []
    for epoch in range(config.epochs):
        for loader in loaders:
            loader.sampler.set_epoch(epoch)
        together = zip(*(loader.batch_sampler for loader in loaders), strict=True)
        epochs.append([[samples[i] for batch in each for i in batch] for each in together])
    return epochs


def merge_into_a_copy(weights, **settings):
    """Copies first, as moving from a GPU would. On the CPU the recipe's .cpu() copies nothing, so saving an epoch would
    add the adapter to the base model in place."""
    return get_merged_lora_ckpt({name: tensor.clone() for name, tensor in weights.items()}, **settings)


def run(arguments, model, start):
    """`tune run`, with the builders shrunk to the shape of `model`. An adapter starts from the file `start`."""
    config = json.loads((Path(model) / "config.json").read_text())
    names = {"vocab_size": "vocab_size", "num_layers": "num_hidden_layers", "num_heads": "num_attention_heads"}
    names |= {"num_kv_heads": "num_key_value_heads", "embed_dim": "hidden_size", "norm_eps": "rms_norm_eps"}
    names |= {"intermediate_dim": "intermediate_size", "tie_word_embeddings": "tie_word_embeddings"}
    shape = {own: config[name] for own, name in names.items()} | {"max_seq_len": 1024}

    def shrunk(builder, **fixed):
        def build(**settings):
            built = builder(**shape, **fixed, **settings)
            if start and torchtune.modules.peft.get_adapter_params(built):  # A teacher has no adapter.
                weights = torch.load(start, weights_only=True, mmap=True)
                assert set(weights) == set(torchtune.modules.peft.get_adapter_params(built))
                built.load_state_dict(weights, strict=False)
            return built

        return build

    llamas = {"llama3_2_1b": shrunk(llama3_2.llama3_2), "lora_llama3_2_1b": shrunk(llama3_2.lora_llama3_2)}
    llamas["qlora_llama3_2_1b"] = shrunk(llama3_2.lora_llama3_2, quantize_base=True)
    qwens = {"qwen2_5_1_5b_instruct": shrunk(qwen2.qwen2), "lora_qwen2_5_1_5b_instruct": shrunk(qwen2.lora_qwen2)}
    with (
        mock.patch.multiple(llama3_2, **llamas),
        mock.patch.multiple(qwen2_5, **qwens),
        mock.patch("torchtune.modules.peft.get_merged_lora_ckpt", merge_into_a_copy),
    ):
        sys.argv = ["tune", *arguments]
        try:
            tune()
        except SystemExit as end:
            assert not end.code, end


if __name__ == "__main__":
    mock.patch("torchtune.models.qwen2_5._tokenizer.truncate", truncate_only_what_is_too_long).start()
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        function, arguments = json.loads(line)
        try:
            answer = {"result": globals()[function](*arguments)}
        except Exception:
            answer = {"failure": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)
