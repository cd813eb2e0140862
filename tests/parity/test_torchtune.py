"""`tune` against torchtune 0.6.1: configs, token ids, labels, steps, losses and files."""

import csv
import itertools
import json
import math
import random
import re
from pathlib import Path

import pyarrow.ipc
import pytest
import torch
import yaml
from harness import write_rows
from safetensors.torch import load_file
from text_harness import random_texts
from torchtune_harness import (
    Torchtune,
    alpaca_rows,
    make_llama,
    make_qwen,
    model_overrides,
    read_log,
    write_llama_tokenizer,
    write_parquet,
    write_qwen_tokenizer,
)

LORA = {"llama": "llama3_2/1B_lora", "qwen": "qwen2_5/1.5B_lora"}
INSTRUCT = "dataset=torchtune.datasets.instruct_dataset"
# With this map, Graft reads only these two columns, as torchtune always does. The braces are doubled for format().
ITS_COLUMNS = "dataset.column_map={{'input': 'input', 'output': 'output'}}"
CHAT = "dataset=torchtune.datasets.chat_dataset"


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    torchtune = Torchtune(tmp_path_factory.mktemp("hf"))
    yield torchtune
    torchtune.close()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    new = tmp_path_factory.mktemp
    untied = make_qwen(new("untied"), tie_word_embeddings=False)
    return {"llama": make_llama(new("llama")), "qwen": make_qwen(new("qwen")), "untied": untied}


def test_built_in_configs_have_torchtunes_values(tune, real):
    files = real("built_in_configs")
    listed, recipe = [], None
    for *first, name in map(str.split, tune("ls").stdout.splitlines()[1:]):
        recipe = first[0] if first else recipe
        listed.append((recipe, name))
    models = ("llama3_2/", "llama3_3/", "qwen2_5/1.5B")
    recipes = [name for name in files if re.fullmatch("(lora|full)_finetune_(single_device|distributed)", name)]
    wanted = {(each, name) for each in recipes for name in files[each] if name.startswith(models)}
    post_training = [name for name in files if "dpo" in name or "distillation" in name]
    assert set(listed) == wanted | {
        (each, name) for each in post_training for name in files[each] if name.startswith("llama3")
    }

    ours = tune.probe({"arguments": [recipe, "--config", name]} for recipe, name in listed)
    from_files = tune.probe({"arguments": [recipe, "--config", files[recipe][name]]} for recipe, name in listed)
    theirs = real("resolve", [(Path(files[recipe][name]).read_text(), []) for recipe, name in listed])
    for built_in, from_file, expected in zip(ours, from_files, theirs, strict=True):
        assert from_file["config"] == expected
        if "profiler" in expected:
            expected["profiler"] = {key: expected["profiler"][key] for key in ("_component_", "enabled")}
        assert built_in["config"] == expected


SCALARS = """1 -7 +3 0 007 089 0x1F 0b11 1_000 3e-4 2E5 -1.5e+3 1. .5 0.10 1e16 1e True false yes No on null ~ None
text a.b /tmp/x train[:95%] 'True' "3" '' "a\\tb" é [q_proj,v_proj] [1,[2.0,null]] [] {} {'x':1,'y':'s'}
\\${a} x\\\\${b.x} ${a} ${b} ${b.x} ${c.y} ${d[0]} ${d.1} ${.x} ${..a} ${a}/logs p${b.x}q${b.y} ${b.${a}} ${nowhere}
${a ${e.x} x y ${oc.env:TUNE_UNSET,fallback} ${oc.env:HOME}/x ${oc.env:TUNE_UNSET}""".split()  # noqa: SIM905
KEYS = ["a", "b", "b.x", "b.y", "b.z.deep", "c", "c.y", "c._component_", "d", "e", "e.x", "new.max_filename"]


def same(left, right):
    """Unlike ==, this distinguishes 1 from 1.0 and from True."""
    return json.dumps(left, sort_keys=True) == json.dumps(right, sort_keys=True)


def test_random_overrides_and_interpolations_are_omegaconfs(tune, real):
    rng = random.Random(0)

    def value():
        return rng.choice(SCALARS if rng.random() < 0.5 else SCALARS[:33])

    def case():
        text = f"a: {value()}\nb: &b\n  x: {value()}  # note\n  y: 2\nc:\n  _component_: one\n  y: {value()}\n"
        text += "d: [\n  1,\n  two,\n]\n" + rng.choice(["", "e: *b\n", "e:\n  <<: *b\n  y: 3\n", "e: ${c}\n"])
        # Unclosed interpolations are closed here, because Graft lets an override replace one and OmegaConf doesn't.
        text = re.sub(r"\$\{a\s", lambda unclosed: "${a}" + unclosed[0][-1], text)
        keys = rng.choices(KEYS, k=rng.randrange(4))
        return text, [
            f"~{key}" if rng.random() < 0.15 else f"{key}={'00030' if 'max' in key else value()}" for key in keys
        ]

    cases = [case() for _ in range(700)]
    ours = tune.probe({"yaml": text, "arguments": overrides} for text, overrides in cases)
    theirs = real("resolve", cases)
    assert 300 < sum(each is not None for each in theirs) < 650
    pairs = zip(cases, ours, theirs, strict=True)
    assert not [(case, own, other) for case, own, other in pairs if not same(own.get("resolved"), other)]

    # What `tune cp` and torchtune_config.yaml hold must mean the same to both.
    written = [own for own in ours if "text" in own]
    again = tune.probe({"yaml": own["text"], "arguments": []} for own in written)
    for own, ours_again, theirs_again in zip(
        written, again, real("resolve", [(own["text"], []) for own in written]), strict=True
    ):
        assert same(own["resolved"], ours_again["resolved"]) and same(own["resolved"], theirs_again), own["text"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rows = alpaca_rows(50)
    write_parquet(folder / "alpaca" / "train-00000-of-00002.parquet", rows[:20])
    write_parquet(folder / "alpaca" / "train-00001-of-00002.parquet", rows[20:])
    write_parquet(folder / "alpaca" / "test-00000-of-00001.parquet", alpaca_rows(9, seed=1))
    write_parquet(folder / "alpaca" / "validation-00000-of-00001.parquet", alpaca_rows(9, seed=2))
    (folder / "table").mkdir()
    with (folder / "table" / "train.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows[:12])])
    table = pyarrow.Table.from_pylist(rows[:12])
    with pyarrow.ipc.new_stream(folder / "rows.arrow", table.schema) as stream:
        stream.write_table(table)
    texts = iter(random_texts(400, seed=3))
    write_rows(
        folder / "odd.jsonl", [{"q": next(texts), "a": f" <|eot_id|>{next(texts)}<tool_call>"} for _ in range(60)]
    )

    def turns(count):
        roles = ["system"] * (count % 2) + ["user", "assistant"] * (1 + count % 3) + ["user"] * (count % 5 == 0)
        return [{"role": role, "content": next(texts)} for role in roles]

    chats = [turns(count) for count in range(12)]
    parts = [[turn | {"content": [{"type": "text", "text": turn["content"]}] * 2} for turn in chat] for chat in chats]
    write_rows(folder / "chat.jsonl", [{"plain": a, "parts": b} for a, b in zip(chats, parts, strict=True)])
    return folder


ALPACA = ["dataset.source=parquet", "dataset.data_dir={data}/alpaca"]
ODD = [INSTRUCT, "dataset.source=json", "dataset.data_files={data}/odd.jsonl"]
ODD += ["dataset.column_map={{'input': 'q', 'output': 'a'}}"]
OPENAI = [CHAT, "dataset.source=json", "dataset.data_files={data}/chat.jsonl", "dataset.conversation_style=openai"]
SHAREGPT = [CHAT, "dataset.source=json", "dataset.data_files={shared}/sharegpt-fastchat/dummy_conversation.json"]
SHAREGPT += ["dataset.conversation_style=sharegpt", "dataset.conversation_column=conversations"]
PACKS_OF_150 = ["dataset.packed=True", "tokenizer.max_seq_len=150", "dataset.train_on_input=True"]
DATASETS = {
    "alpaca": [*ALPACA, "batch_size=3", "gradient_accumulation_steps=3", "epochs=3"],
    "real alpaca": ["dataset.source=json", "dataset.data_files={shared}/llms-from-scratch/instruction-data.json"],
    "answers only": [*ALPACA, "dataset.train_on_input=False", "max_steps_per_epoch=4", "epochs=2", "shuffle=False"],
    "kubeflow": [*ALPACA, INSTRUCT, ITS_COLUMNS, "dataset.split=train[:95%]"],
    "slices": [*ALPACA, "dataset.split=train[5%:25%]+test[-4:]+validation[2:7]+train[-15%:]"],
    "csv": ["dataset.source=csv", "dataset.data_files={data}/table/train.csv"],
    "folder of csv": ["dataset.source={data}/table"],
    "arrow": ["dataset.source=arrow", "dataset.data_files={data}/rows.arrow"],
    "odd texts": [*ODD, "dataset.new_system_prompt=Be brief.", "dataset.train_on_input=True"],
    "cut": [*ODD, "tokenizer.max_seq_len=70", "batch_size=6"],
    "packed": [*ALPACA, INSTRUCT, ITS_COLUMNS, *PACKS_OF_150],
    "openai": [*OPENAI, "dataset.conversation_column=plain", "dataset.train_on_input=True"],
    "openai parts": [*OPENAI, "dataset.conversation_column=parts", "dataset.new_system_prompt=Be brief."],
    "sharegpt": [*SHAREGPT, "dataset.split=train[:60]"],
}


def rows_of(sample):
    """Returns a sample's rows as pairs of inputs and targets, which is all that the loss depends on."""
    starts = list(itertools.accumulate(sample.get("seq_lens", [len(sample["tokens"])]), initial=0))
    targets = sample["labels"][1:] + [-100]
    rows = [(sample["tokens"][a:b], targets[a:b]) for a, b in itertools.pairwise(starts)]
    return [row for row in rows if set(row[1]) != {-100}]


def compare_rows(tune, real, name, overrides, ranks):
    request = {"arguments": ["lora_finetune_distributed", "--config", name, *overrides]}
    answer, ours = tune.probe([request, request | {"ranks": ranks}])
    config = answer["config"]
    expected, pending = [], []
    # This mirrors the recipes' loop, in which leftover batches accumulate into the next epoch's first step.
    for epoch in real("batches", name, overrides, ranks):
        for count, batch in enumerate(epoch, 1):
            pending += [row for sample in batch for row in rows_of(sample)]
            if count % config["gradient_accumulation_steps"] == 0:
                expected, pending = [*expected, pending], []
            if count // config["gradient_accumulation_steps"] == config["max_steps_per_epoch"]:
                break
    assert len(ours["steps"]) == len(expected) > 1
    for step, theirs in zip(ours["steps"], expected, strict=True):
        assert len(step) == len(theirs)
        # In a pack, a row may end with the next one's first token, as a target only.
        found = [((ids, labels[1:] + [-100]), (ids[:-1], labels[1:])) for ids, labels in step]
        found = [b if config["dataset"]["packed"] and a not in theirs else a for a, b in found]
        assert found == theirs if ranks == 1 else sorted(found) == sorted(theirs)


@pytest.mark.parametrize("family", LORA)
@pytest.mark.parametrize("dataset", DATASETS)
def test_steps_have_torchtunes_ids_and_labels(tune, real, models, data, request, family, dataset):
    needs_shared = any("{shared}" in word for word in DATASETS[dataset])
    shared = request.getfixturevalue("shared_data") if needs_shared else None
    model = models[family]
    overrides = [*model_overrides(model), f"tokenizer.special_tokens_path={model}/special_tokens.json"]
    overrides += ["batch_size=2", "gradient_accumulation_steps=2"]
    overrides += [word.format(data=data, shared=shared) for word in DATASETS[dataset]]
    compare_rows(tune, real, LORA[family], overrides, 3 if dataset == "alpaca" else 1)


@pytest.mark.parametrize("family", LORA)
def test_special_tokens_have_their_real_ids(tune, real, data, tmp_path, family):
    write, size = (write_llama_tokenizer, 128000) if family == "llama" else (write_qwen_tokenizer, 151643)
    overrides = [*model_overrides(write(tmp_path, size)), "batch_size=2", *(word.format(data=data) for word in ODD)]
    compare_rows(tune, real, LORA[family], overrides, 1)


EVERY_MODULE = "model.lora_attn_modules=[q_proj,k_proj,v_proj,output_proj]"
ADAPTER = ["model.lora_rank=4", "model.lora_alpha=12", "optimizer.lr=3e-3", "lr_scheduler.num_warmup_steps=2"]
WHOLE = ["optimizer=torch.optim.AdamW", "optimizer_in_bwd=False", "optimizer.lr=3e-4", "optimizer.weight_decay=30"]
SCHEDULE = ["lr_scheduler.num_cycles=0.8", "optimizer.betas=[0.8,0.9]", "optimizer.eps=1e-4", "clip_grad_norm=0.5"]
PACKED = ["dataset.packed=True", "tokenizer.max_seq_len=128", "dataset.train_on_input=True", "batch_size=1"]
RUNS = {
    "lora": ("llama", "llama3_2/1B_lora", [*ADAPTER, EVERY_MODULE]),
    "shuffled, clipped": ("llama", "llama3_2/1B_lora", [*ADAPTER, *SCHEDULE, "shuffle=True"]),
    "dora": ("llama", "llama3_2/1B_lora", [*ADAPTER, EVERY_MODULE, "model.use_dora=True"]),
    "qlora": ("llama", "llama3_2/1B_qlora", ADAPTER),
    "full": ("llama", "llama3_2/1B_full", WHOLE),
    "qwen lora": ("untied", "qwen2_5/1.5B_lora", [*ADAPTER, "model.apply_lora_to_output=True"]),
    "qwen alpaca": ("qwen", "qwen2_5/1.5B_lora", [*ADAPTER, "dataset=torchtune.datasets.alpaca_dataset"]),
    "qwen packed": ("qwen", "qwen2_5/1.5B_lora", [*ADAPTER, *PACKED]),
    "qwen full": ("qwen", "qwen2_5/1.5B_full", WHOLE),
}


@pytest.mark.sampled
@pytest.mark.parametrize("case", RUNS)
def test_training_is_torchtunes(tune, real, models, data, tmp_path, case):
    family, config, overrides = RUNS[case]
    model, full = models[family], "full" in config
    command = ["run", f"{'full' if full else 'lora'}_finetune_single_device", "--config", f"{config}_single_device"]
    command += [*model_overrides(model), INSTRUCT, *(word.format(data=data) for word in [*ALPACA, ITS_COLUMNS])]
    command += ["dataset.split=train[:23]", "batch_size=2", "gradient_accumulation_steps=2", "epochs=2"]
    command += ["device=cpu", "dtype=fp32", "shuffle=False", *overrides]
    ours, theirs, start = tmp_path / "ours", tmp_path / "theirs", None
    tune(*command, f"output_dir={ours}")
    if not full:
        tune(*command, f"output_dir={tmp_path}/start", "optimizer.lr=0", "epochs=1", "max_steps_per_epoch=1")
        start = tmp_path / "start" / "epoch_0" / "adapter_model.pt"
    specials = f"tokenizer.special_tokens_path={model}/special_tokens.json"
    real("run", [*command, specials, f"output_dir={theirs}"], model, start)

    log, expected = read_log(ours), read_log(theirs)
    assert [list(line) for line in log] == [list(line) for line in expected] and len(log) >= 8
    print("largest difference in loss:", max(abs(a["loss"] - b["loss"]) for a, b in zip(log, expected, strict=True)))
    for line, other in zip(log, expected, strict=True):
        assert line["step"] == other["step"] and line["lr"] == pytest.approx(other["lr"], rel=1e-12, abs=1e-18)
        assert abs(line["loss"] - other["loss"]) < (0.01 * other["loss"] if case == "qlora" else 1e-3)
        assert line.get("grad_norm") == pytest.approx(other.get("grad_norm"), rel=1e-3)

    def files(run):
        return {str(path.relative_to(run)) for path in run.glob("epoch_*/**/*") if path.is_file()}

    # PEFT's files have a folder of their own, and of the base's files only known ones are copied.
    moved = {re.sub(r"(adapter_config.json|adapter_model.safetensors)", r"adapter/\1", name) for name in files(theirs)}
    assert files(ours) == {name for name in moved if not name.endswith("special_tokens.json")}
    index = "epoch_1/model.safetensors.index.json"
    own, other = (json.loads((run / index).read_text()) for run in (ours, theirs))
    assert own["weight_map"] == other["weight_map"]
    assert own == other or case == "qlora"  # torchtune saves what was NF4 in bf16, whatever the dtype.
    saved = [yaml.safe_load((run / "torchtune_config.yaml").read_text()) for run in (ours, theirs)]
    assert saved[0]["dataset"] == saved[1]["dataset"] and saved[0]["checkpointer"] == saved[1]["checkpointer"]
    # Most of QLoRA's change is NF4's rounding, which differs a little between the two. Merging into the unquantised
    # weights by mistake would give a share of 1.
    share = 0.5 if case == "qlora" else 0.02
    compared = [("model-00001-of-00001.safetensors", load_file, load_file(model / "model.safetensors"))]
    compared += [] if full else [("adapter_model.pt", torch.load, torch.load(start))]
    for name, load, before in compared:
        own, other = (load(run / "epoch_1" / name) for run in (ours, theirs))
        for key, value in other.items():
            # The keys' bias has almost no gradient, so Adam magnifies rounding there.
            if not key.endswith("k_proj.bias"):
                assert (own[key] - value).norm() <= share * (value - before[key]).norm(), key


PAIRS = [
    "dataset=torchtune.datasets.preference_dataset",
    "dataset.source=json",
    "dataset.data_files={folder}/pairs.jsonl",
]
STACK_EXCHANGE = ["dataset.source=json", "dataset.data_files={folder}/pairs.jsonl"]
DPO = ["lora_dpo_single_device", "--config", "llama3_1/8B_lora_dpo_single_device", "checkpointer.model_type=LLAMA3_2"]
DPO += ["model._component_=torchtune.models.llama3_2.lora_llama3_2_1b", "gradient_accumulation_steps=2"]
DISTIL = ["knowledge_distillation_single_device", "--config", "llama3_2/8B_to_1B_KD_lora_single_device", *ALPACA]
DISTIL += ["teacher_model._component_=torchtune.models.llama3_2.llama3_2_1b", "gradient_accumulation_steps=1"]
DISTIL += ["teacher_checkpointer.checkpoint_dir={teacher}", "teacher_checkpointer.checkpoint_files=[model.safetensors]"]
DISTIL += ["checkpointer.model_type=LLAMA3_2", "teacher_checkpointer.model_type=LLAMA3_2"]
POST_TRAINING = {
    "dpo": [*DPO, *PAIRS, "loss.beta=0.05", "loss.label_smoothing=0.1"],
    "rso": [*DPO, *STACK_EXCHANGE, "loss=torchtune.rlhf.loss.RSOLoss", "loss.gamma=0.02"],
    "forward": [*DISTIL, "clip_grad_norm=0.002"],
    "symmetric": [
        *DISTIL,
        "kd_loss=torchtune.modules.loss.SymmetricKLWithChunkedOutputLoss",
        "kd_loss.sym_kd_ratio=0.3",
    ],
    "reverse": [*DISTIL, "kd_loss=torchtune.modules.loss.ReverseKLWithChunkedOutputLoss", "kd_ratio=0.8"],
}


def write_pairs(folder, as_chats):
    def pair(row, other):
        chats = [
            [{"role": "user", "content": row["instruction"]}, {"role": "assistant", "content": each["output"]}]
            for each in (row, other)
        ]
        texts = {"question": row["instruction"], "response_j": row["output"], "response_k": other["output"]}
        return {"chosen": chats[0], "rejected": chats[1]} if as_chats else texts

    write_rows(folder / "pairs.jsonl", map(pair, alpaca_rows(80), alpaca_rows(80, seed=1)))


@pytest.mark.parametrize("method", ["lora", "full"])
def test_distributed_dpo_learns_as_one_process_does(tune, models, tmp_path, method):
    """torchtune's distributed recipes need a GPU."""
    write_pairs(tmp_path, as_chats=True)
    model = models["llama"]
    command = [f"{method}_dpo_distributed", "--config", f"llama3_1/8B_{method}_dpo", *model_overrides(model)]
    command += [*(word.format(folder=tmp_path) for word in PAIRS), "device=cpu", "dtype=fp32", "shuffle=false"]
    command += [f"ref_checkpointer.checkpoint_dir={model}"] if method == "full" else []
    command += ["max_steps_per_epoch=6", "gradient_accumulation_steps=1", "lr_scheduler.num_warmup_steps=1"]
    for ranks in (1, 2):
        tune("run", f"--nproc_per_node={ranks}", *command, f"batch_size={4 // ranks}", f"output_dir={tmp_path}/{ranks}")
    one, two = ([line["loss"] for line in read_log(tmp_path / name)] for name in "12")
    assert one[0] == pytest.approx(math.log(2), abs=1e-5) and one[-1] != pytest.approx(one[0], abs=1e-3)
    assert one == pytest.approx(two, abs=1e-4)


@pytest.mark.parametrize("case", POST_TRAINING)
def test_dpo_and_distillation_are_torchtunes(tune, real, models, data, tmp_path, case):
    write_pairs(tmp_path, as_chats=case == "dpo")
    model, teacher = models["llama"], make_llama(tmp_path / "teacher", deviation=0.09)
    command = ["run", *(word.format(data=data, folder=tmp_path, teacher=teacher) for word in POST_TRAINING[case])]
    command += [
        *model_overrides(model),
        "checkpointer.checkpoint_files=[model.safetensors]",
        *ADAPTER,
        "optimizer.lr=3e-4",
    ]
    command += ["batch_size=2", "max_steps_per_epoch=20", "device=cpu", "dtype=fp32"]
    ours, theirs, start = tmp_path / "ours", tmp_path / "theirs", tmp_path / "start" / "epoch_0" / "adapter_model.pt"
    tune(*command, f"output_dir={ours}")
    tune(*command, f"output_dir={tmp_path}/start", "optimizer.lr=0", "max_steps_per_epoch=1")
    real(
        "run",
        [*command, f"tokenizer.special_tokens_path={model}/special_tokens.json", f"output_dir={theirs}"],
        model,
        start,
    )

    log, expected = read_log(ours), read_log(theirs)
    assert len(log) == 20 and list(log[0]) == [name for name in expected[0] if not name.startswith("logits/")]
    for line, other in zip(log, expected, strict=True):
        for name in line.keys() & {"loss", "class_loss", "kd_loss", "lr"}:
            assert line[name] == pytest.approx(other[name], abs=1e-4), line
        assert line.get("grad_norm") == pytest.approx(other.get("grad_norm"), rel=1e-3)
    before, own, other = (
        torch.load(each) for each in (start, *(run / "epoch_0" / start.name for run in (ours, theirs)))
    )
    for key, value in other.items():
        assert (own[key] - value).abs().max() <= 1e-3 and (own[key] - value).norm() <= 0.02 * (
            value - before[key]
        ).norm(), key


SHARDED = {
    "lora": ["lora_finetune_single_device", "--config", LORA["llama"], *ALPACA, *ADAPTER, EVERY_MODULE],
    "dora": ["lora_finetune_single_device", "--config", LORA["llama"], *ALPACA, *ADAPTER, "model.use_dora=True"],
    "full": ["full_finetune_single_device", "--config", "llama3_2/1B_full_single_device", *ALPACA, *WHOLE],
    "dpo": [*DPO, *PAIRS, *ADAPTER],
    # torchtune multiplies this gradient by the number of ranks, which only AdamW's epsilon would notice.
    "distill": [*DISTIL, *ADAPTER, "optimizer.eps=1e-14"],
}


@pytest.mark.sampled
@pytest.mark.parametrize("case", SHARDED)
def test_fully_sharded_ranks_train_as_torchtunes_single_device_does(tune, real, models, data, tmp_path, case):
    """torchtune's distributed recipes need a GPU. Two ranks with one row each take the rows of its batch of two."""
    write_pairs(tmp_path, as_chats=True)
    model, teacher = models["llama"], make_llama(tmp_path / "teacher", deviation=0.09)
    command = ["run", *(word.format(data=data, folder=tmp_path, teacher=teacher) for word in SHARDED[case])]
    command += [*model_overrides(model), "checkpointer.checkpoint_files=[model.safetensors]", "optimizer.lr=3e-4"]
    command += ["batch_size=2", "gradient_accumulation_steps=1", "max_steps_per_epoch=10", "shuffle=False"]
    command += ["device=cpu", "dtype=fp32"]
    ours, theirs, first = tmp_path / "ours", tmp_path / "theirs", tmp_path / "start"
    tune(*command, f"output_dir={first}", "optimizer.lr=0", "max_steps_per_epoch=1")
    start = None if case == "full" else first / "epoch_0" / "adapter_model.pt"
    specials = f"tokenizer.special_tokens_path={model}/special_tokens.json"
    real("run", [*command, specials, f"output_dir={theirs}"], model, start)

    (tmp_path / "config.yaml").write_text(tune("cat", command[3]).stdout)
    distributed = [
        command[1].replace("single_device", "distributed"),
        "--config",
        tmp_path / "config.yaml",
        *command[4:],
    ]
    assert (
        "(fully sharded)"
        in tune("run", "--nproc_per_node=2", *distributed, "batch_size=1", f"output_dir={ours}").stderr
    )
    losses, expected = ([line["loss"] for line in read_log(run)] for run in (ours, theirs))
    assert len(losses) == 10 and losses == pytest.approx(expected, abs=1e-4)
    before = load_file(model / "model.safetensors")
    own, other = (load_file(run / "epoch_0" / "model-00001-of-00001.safetensors") for run in (ours, theirs))
    for key, value in other.items():
        assert (own[key] - value).norm() <= 0.02 * (value - before[key]).norm(), key
