"""Tiny models laid out as Llama 3's and Qwen2.5's downloads are, Graft's `tune`, and the real torchtune."""

import functools
import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import torch
from availability import skip_unless_ci
from harness import make_model
from text_harness import train_ranks, write_config, write_ranks

ROOT = Path(__file__).resolve().parents[2]
RANKS = 600
# torchao's NF4 needs matrices of a multiple of 16,384 values. torchtune has no head_dim of its own.
SHAPE = {"hidden_size": 256, "intermediate_size": 128, "head_dim": 32, "max_position_embeddings": 16384}
SHAPE |= {"rms_norm_eps": 1e-5, "tie_word_embeddings": True, "deviation": 0.06}
LLAMA_ROPE = {"rope_type": "llama3", "rope_theta": 500000.0, "factor": 32.0, "original_max_position_embeddings": 8192}
LLAMA_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_SPECIALS = "begin_of_text end_of_text reserved_0 reserved_1 finetune_right_pad_id step_id start_header_id"
LLAMA_SPECIALS = [f"<|{name}|>" for name in f"{LLAMA_SPECIALS} end_header_id eom_id eot_id python_tag image".split()]
QWEN_SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
QWEN_SPECIALS += [f"<|unused_{i}|>" for i in range(11)] + ["<tool_call>", "</tool_call>"]


@functools.cache
def ranks_of(size):
    """Returns tiktoken ranks. Those beyond RANKS are filler that no text has, so that special tokens get their real
    ids."""
    ranks = train_ranks(RANKS)
    return ranks | {b"\xff%d\xff" % rank: rank for rank in range(len(ranks), size)}


def write_specials(folder, names, first, **entries):
    """Also writes special_tokens.json for the real torchtune, whose default ids are far beyond a tiny vocabulary."""
    tokens = {str(first + i): {"content": name, "special": True} for i, name in enumerate(names)}
    write_config(folder, added_tokens_decoder=tokens, **entries)
    listed = [{"id": int(number), **token} for number, token in tokens.items()]
    (folder / "special_tokens.json").write_text(json.dumps({"added_tokens": listed}))
    return folder


def write_llama_tokenizer(folder, size=RANKS):
    write_ranks(folder / "original" / "tokenizer.model", ranks_of(size))
    return write_specials(folder, LLAMA_SPECIALS, size, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>")


def write_qwen_tokenizer(folder, size=RANKS):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()
    ids = {"".join(map(letters.get, token)): rank for token, rank in ranks_of(size).items()}
    merged = sorted((token for token in ids if ids[token] < RANKS), key=ids.get)
    halves = [(token[:cut], token[cut:]) for token in merged for cut in range(1, len(token))]
    (folder / "vocab.json").write_text(json.dumps(ids))
    (folder / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in halves if a in ids and b in ids))
    return write_specials(folder, QWEN_SPECIALS, size, tokenizer_class="Qwen2Tokenizer", eos_token="<|im_end|>")


def make_llama(folder, dtype=torch.float32, **settings):
    """Writes config.json, model.safetensors and original/tokenizer.model."""
    settings = SHAPE | {"vocab_size": RANKS + 24, "rope_parameters": LLAMA_ROPE} | settings
    return write_llama_tokenizer(make_model(folder, "llama", dtype, **settings))


def make_qwen(folder, dtype=torch.float32, **settings):
    """Writes config.json, model.safetensors, vocab.json and merges.txt."""
    rope = {"rope_type": "default", "rope_theta": 1e6}
    settings = SHAPE | {"vocab_size": RANKS + 24, "rope_parameters": rope, "use_sliding_window": False} | settings
    return write_qwen_tokenizer(make_model(folder, "qwen2", dtype, **settings))


def alpaca_rows(count, seed=0):
    """Returns generated rows with Alpaca's columns. As in Alpaca, some inputs are empty."""
    rng = random.Random(seed)
    words = ["the", "token", "file", "text", "return", "path", "import", "random", "of", "in", "12", "folder,"]

    def sentence(most):
        return " ".join(rng.choices(words, k=rng.randint(1, most)))

    return [
        {"instruction": sentence(6), "input": sentence(8) if i % 3 else "", "output": sentence(20) + ".\n"}
        for i in range(count)
    ]


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def model_overrides(model):
    """Returns the overrides that point a built-in config at a model's folder."""
    overrides = [f"checkpointer.checkpoint_dir={model}"]
    if (model / "vocab.json").exists():
        return [*overrides, f"tokenizer.path={model}/vocab.json", f"tokenizer.merges_file={model}/merges.txt"]
    return [*overrides, f"tokenizer.path={model}/original/tokenizer.model"]


def read_log(output):
    """Parses the lines of a run's logs/log_*.txt into dicts, each with its "step"."""
    lines = []
    for line in "".join(path.read_text() for path in sorted(output.glob("logs/log_*.txt"))).splitlines():
        step, pairs = line.removeprefix("Step ").split(" | ")
        lines.append({"step": int(step)} | {k: float(v) for k, v in (pair.split(":") for pair in pairs.split())})
    return lines


class Tune:
    """Runs Graft's `tune` as a user would."""

    def __init__(self, build):
        self.program = build / "bin" / "tune"
        self.probe_program = build / "tests" / "bin" / "tune_probe"

    def __call__(self, *arguments, status=0, **variables):
        command = [self.program, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
        assert result.returncode == status, result.stderr
        return result

    def probe(self, requests):
        """See tests/cli/tune_probe.cpp."""
        lines = "".join(json.dumps(request) + "\n" for request in requests)
        result = subprocess.run([self.probe_program], input=lines.encode(), stdout=subprocess.PIPE, check=True)
        return [json.loads(line) for line in result.stdout.splitlines()]


def install_torchtune():
    """Returns a folder for PYTHONPATH. torchtune stays out of the test environment, where torchao would change PEFT."""
    requirements = ROOT / "env" / "torchtune.txt"
    cache = os.environ.get("GRAFT_CACHE", Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "graft")
    digest = hashlib.sha256(requirements.read_bytes() + sys.implementation.cache_tag.encode()).hexdigest()
    folder = Path(cache) / f"torchtune-{digest[:12]}"
    if not folder.exists():
        partial = folder.with_suffix(f".{os.getpid()}")
        options = ["--no-deps", "--no-compile", "--target", partial, "--requirement", requirements]
        result = subprocess.run([sys.executable, "-m", "pip", "install", *options], capture_output=True, text=True)
        if result.returncode != 0:
            shutil.rmtree(partial, ignore_errors=True)
            skip_unless_ci(f"no torchtune: {result.stderr[-500:]}")
        partial.rename(folder)
    return folder


class Torchtune:
    """The real torchtune, in one process that answers calls to the functions of real_torchtune.py."""

    def __init__(self, scratch):
        variables = {"PYTHONPATH": str(install_torchtune()), "HF_HOME": str(scratch), "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, Path(__file__).with_name("real_torchtune.py")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, env=os.environ | variables, **pipes)

    def __call__(self, function, *arguments):
        print(json.dumps([function, arguments], default=str), file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        assert "failure" not in answer, answer["failure"]
        return answer["result"]

    def close(self):
        self.process.communicate()
