"""Reads the pages of the manual, and makes the tiny model that its commands are run on."""

import re
import shutil
from pathlib import Path

import torch
import transformers

ROOT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def code_blocks(page):
    """The language and the text of each fenced block, in order."""
    return FENCED_BLOCK.findall((ROOT / page).read_text())


def make_tiny_model(folder, real_model, seed=0):
    """A random model with the real one's tokenizer, template and context, so that data is read in the same way."""
    folder.mkdir(parents=True)
    for name in ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]:
        shutil.copy(real_model / name, folder)
    config = transformers.AutoConfig.from_pretrained(real_model)
    config.update({"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "initializer_range": 0.15})
    config.update({"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "dtype": torch.float32})
    # A padding token's embedding starts at zero, so Graft would take this model's stop token for an untrained one.
    config.pad_token_id = None
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
