"""What a release offered and stored, kept in tests/released/VERSION so that later ones are held to it.

To keep a new release:
    PYTHONPATH=build/python:tests/support:tests/cli scripts/with-env.sh test python tests/workflows/releases.py VERSION
"""

import enum
import functools
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from harness import Graft, make_model, make_rows, write_rows
from megatron_harness import random_documents, write_corpus
from test_help import help_pages
from torchtune_harness import Tune, alpaca_rows, make_llama, model_overrides

ROOT = Path(__file__).resolve().parents[2]
RELEASED = ROOT / "tests/released"
VOCABULARY = 40
SHAPE = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
SHAPE |= {"num_key_value_heads": 1, "tie_word_embeddings": True}
KEPT_STEP, LAST_STEP = 3, 6

# Between them they have everything that a checkpoint can hold, and every use of the seed.
TRAIN = {"max_steps": LAST_STEP, "batch_size": 3, "lr": 1e-2, "precision": "fp32"}
PRETRAIN = {"train_iters": LAST_STEP, "micro_batch_size": 2, "seq_length": 12, "lr": 1e-2, "split": "8,1,1"}
RUNS = {
    "lora": TRAIN | {"lora_rank": 2, "lora_dropout": 0.2, "eval_split": 0.2, "eval_every": 2, "patience": 5},
    "qdora": TRAIN | {"lora_rank": 2, "method": "qdora"},
    "full": TRAIN | {"method": "full", "hidden_dropout": 0.1, "attention_dropout": 0.1},
    "pretrain": PRETRAIN | {"eval_iters": 1, "fp16": True, "initial_loss_scale": 64, "loss_scale_window": 2},
}


def run_on(graft, folder, name, **options):
    """With the model and the data that are in `folder`."""
    if name == "pretrain":
        return graft("pretrain", model=folder / "model", data_path=folder / "corpus", **options)
    return graft("train", model=folder / "model", data=folder / "rows.jsonl", **options)


def tune_command(folder):
    recipe = ["lora_finetune_single_device", "--config", "llama3_2/1B_lora_single_device", "dtype=fp32", "epochs=2"]
    recipe += ["model.lora_rank=2", "optimizer.lr=1e-2", "lr_scheduler.num_warmup_steps=1"]
    recipe += ["batch_size=2", "gradient_accumulation_steps=1", "save_adapter_weights_only=True"]
    recipe += ["dataset.source=json", f"dataset.data_files={folder}/alpaca.jsonl", f"output_dir={folder}/tune"]
    return ["run", *recipe, *model_overrides(folder / "llama")]


@functools.cache
def command_surface(build):
    """Each command's flags, and the words that those with choices take."""
    surface = {}
    for program in ["graft", "tune"]:
        for command, text in help_pages(build / "bin" / program):
            declared = " ".join(re.findall(r"^(?:Usage: .*| {10}--\S+(?: --\S+)*(?: \S+)?)", text, re.MULTILINE))
            words = set(re.findall(r"--\w[\w-]*", declared))
            for flag, choices in re.findall(r"(--[\w-]+) ([\w.-]+(?:\|[\w.-]+)+)", declared):
                words |= {f"{flag}={choice}" for choice in choices.split("|")}
            surface[command] = words
    return surface


def parameters_of(function):
    """Those that can be passed by position have it before their name."""
    parameters = enumerate(inspect.signature(function).parameters.values())
    return {each.name if each.kind == each.KEYWORD_ONLY else f"{index}:{each.name}" for index, each in parameters}


def python_surface():
    from graft import trainer
    from graft.trainer import options

    surface = {}
    for module in [trainer, options]:
        surface[module.__name__] = set(module.__all__)
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if isinstance(value, enum.EnumType):
                surface[path] = set(value.__members__)
            elif inspect.isclass(value):
                surface[path] = parameters_of(value)
                for member, method in inspect.getmembers(value, inspect.isfunction):
                    if not member.startswith("_"):
                        surface[f"{path}.{member}"] = parameters_of(method)
    return surface


def read_surface(path):
    return {name: set(words.split()) for name, words in (line.split(" ->") for line in path.read_text().splitlines())}


def keep_runs(build, folder):
    make_model(folder / "model", "llama", torch.bfloat16, vocab_size=VOCABULARY, **SHAPE)
    write_rows(folder / "rows.jsonl", [{"input_ids": [i % VOCABULARY for i in r["input_ids"]]} for r in make_rows(10)])
    write_corpus(folder / "corpus", random_documents(40, 16, vocabulary=VOCABULARY))
    for name, options in RUNS.items():
        run_on(Graft(build, folder), folder, name, output=folder / name, save_every=KEPT_STEP, **options)
        shutil.rmtree(folder / name / f"checkpoint-{LAST_STEP}")

    make_llama(folder / "llama", torch.bfloat16, **SHAPE)
    (folder / "llama/special_tokens.json").unlink()
    write_rows(folder / "alpaca.jsonl", alpaca_rows(6))
    Tune(build)(*tune_command(folder))
    shutil.rmtree(folder / "tune/epoch_0")


def keep_jobs(build, folder):
    def job(*arguments):
        variables = os.environ | {"GRAFT_JOBS": str(folder / "jobs")}
        command = [build / "bin/graft", "job", arguments[0], "--backend", "local", *arguments[1:]]
        return subprocess.run(command, env=variables, cwd=folder, capture_output=True, text=True).stdout

    for name, status in [("good", 0), ("bad", 3)]:
        job("submit", "--name", name, "--framework", "jax", "--", "sh", "-c", f"echo {name} job; exit {status}")
        job("wait", name)
        record = folder / "jobs" / name / "job.json"
        record.write_text(json.dumps(json.loads(record.read_text()) | {"host": "localhost"}, indent=2) + "\n")


def keep(version):
    if (RELEASED / version).exists():
        sys.exit(f"{version} is kept already, and what is kept never changes")
    build, folder = ROOT / "build", Path("/tmp/graft-release")  # The runs record their folder.
    folder.mkdir()
    keep_runs(build, folder)
    keep_jobs(build, folder)
    surface = command_surface(build) | python_surface()
    lines = [" ".join([name, "->", *sorted(words)]) + "\n" for name, words in sorted(surface.items())]
    (folder / "surface.txt").write_text("".join(lines))
    shutil.move(folder, RELEASED / version)


if __name__ == "__main__":
    keep(sys.argv[1])
