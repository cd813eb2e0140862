"""`tune` loses nothing: no part of a row, no setting, no earlier result, and no secret to what gets published."""

import json
import random
import shutil
import signal
import subprocess

import pytest
from harness import write_rows
from serving_harness import serve, wait_for
from test_tune import BAD_INPUT, FAST, FULL, LORA, contents
from torchtune_harness import alpaca_rows, make_llama, make_qwen, model_overrides, read_log

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
INSTRUCT = ["dataset=torchtune.datasets.instruct_dataset"]
CHAT = ["dataset=torchtune.datasets.chat_dataset", "dataset.conversation_column=messages"]
CHAT += ["dataset.conversation_style=openai"]
ONE_ROW_A_STEP = ["batch_size=1", "gradient_accumulation_steps=1", "shuffle=False", "dataset.source=json"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_llama(tmp_path_factory.mktemp("llama"), **SMALL)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def command(llama, tmp_path, out):
    """The words of a run with three steps an epoch."""
    rows = write_rows(tmp_path / "alpaca.jsonl", alpaca_rows(3))

    def words(*overrides, model=llama, recipe=(*LORA, *FAST)):
        usual = [*INSTRUCT, *ONE_ROW_A_STEP, f"dataset.data_files={rows}", "dtype=fp32", f"output_dir={out}"]
        return ["run", *recipe, *model_overrides(model), *usual, *overrides]

    return words


@pytest.fixture
def encode(tune, llama, tmp_path):
    """For each case, which is rows and overrides: the ids and labels of each row, or the error."""

    def each(*cases, model=llama, recipe=LORA):
        requests = []
        for number, (rows, overrides) in enumerate(cases):
            file = write_rows(tmp_path / f"{number}.jsonl", rows)
            arguments = [*recipe, *model_overrides(model), *ONE_ROW_A_STEP, f"dataset.data_files={file}", *overrides]
            requests.append({"arguments": arguments, "ranks": 1})
        return [answer.get("error") or [row for (row,) in answer["steps"]] for answer in tune.probe(requests)]

    return each


def test_an_instruction_is_joined_to_the_input(encode):
    rows = [row | {"id": i} for i, row in enumerate(alpaca_rows(6))] + [{"instruction": "Count", "output": "1"}]
    for row in rows[:6]:  # As in tatsu-lab/alpaca.
        row["text"] = "Below is an instruction that describes a task.\n\n### Instruction:\n{instruction}".format(**row)
        row["text"] += "\n\n### Input:\n{input}\n\n### Response:\n{output}".format(**row)
    joined = [
        {"input": "\n\n".join(filter(None, [row["instruction"], row.get("input")])), "output": row["output"]}
        for row in rows
    ]
    alone = [{"input": row["input"], "output": row["output"]} for row in rows[:6]]
    mapped = [*INSTRUCT, "dataset.column_map={input: input, output: output}"]
    answers = encode((rows, INSTRUCT), (joined, mapped), (rows[:6], mapped), (alone, INSTRUCT), (rows, []))
    assert len(answers[0]) == len(answers[4]) == 7
    assert answers[0] == answers[1] and answers[2] == answers[3] != answers[0][:6]


def test_each_part_of_a_row_is_trained_or_named_in_a_refusal(encode):
    rng = random.Random(0)
    names = ["instruction", "system", "system_prompt", "context", "passage", "history", "tools", "rejected", "image"]
    cases = []
    for _ in range(40):
        part, text = rng.choice(names + ["reasoning_content", "tool_calls"]), f"the word is w{rng.randrange(10**6)}"
        answer = {"role": "assistant", "content": "Yes"}
        if part in names and rng.random() < 0.5:
            overrides, plain = INSTRUCT, {"input": "Is it?", "output": "Yes", "source": "web", "score": 3}
        else:
            overrides, plain = CHAT, {"messages": [{"role": "user", "content": "Is it?"}, answer], "id": "a1"}
        row = plain | ({part: text} if part in names else {"messages": [plain["messages"][0], answer | {part: text}]})
        ignoring = [*overrides, f"dataset.ignore_columns=[{part}]"]
        cases.append((part, ([plain], overrides), ([row], overrides), ([row], ignoring)))
    answers = iter(encode(*(request for _, *requests in cases for request in requests)))
    refusals = 0
    for part, *_ in cases:
        without, whole, ignored = next(answers), next(answers), next(answers)
        assert ignored == without and not isinstance(without, str)
        if isinstance(whole, str):
            refusals += 1
            assert f'"{part}"' in whole and "dataset.ignore_columns" in whole
        else:
            assert len(whole[0][0]) > len(without[0][0]) + 4, part
    assert 10 < refusals < 38


def test_a_turn_that_is_marked_as_bad_is_not_trained(encode):
    def chat(**mark):
        turns = [("user", "2+2?", {}), ("assistant", "5", mark), ("user", "No", {}), ("assistant", "4", {})]
        return [{"messages": [{"role": role, "content": text} | keys for role, text, keys in turns]}]

    (plain,), (marked,) = encode((chat(), CHAT), (chat(weight=0), CHAT))
    trained = [[i for i, label in enumerate(labels) if label != -100] for _, labels in (plain, marked)]
    assert marked[0] == plain[0] and trained[1] == trained[0][len(trained[0]) // 2 :]


def test_qwens_stop_token_is_trained_in_a_row_that_fits(encode, tmp_path):
    rows, recipe = alpaca_rows(3), [*LORA[:2], "qwen2_5/1.5B_lora_single_device"]
    model = make_qwen(tmp_path / "qwen", **SMALL)
    whole, limited = encode(
        (rows, INSTRUCT), (rows, [*INSTRUCT, "tokenizer.max_seq_len=500"]), model=model, recipe=recipe
    )
    assert limited == whole and all(labels[-1] == ids[-1] for ids, labels in whole)


def test_a_setting_that_nothing_uses_is_an_error(tune, tmp_path):
    text = tune("cat", LORA[2]).stdout

    def request(added="", *overrides, rank="64"):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.yaml"
        file.write_text(added + "\n" + text.replace("lora_rank: 64", f"lora_rank: {rank}"))
        return {"arguments": [*LORA[:2], str(file), *overrides]}

    overrides = {"lr=1e-5": "optimizer.lr?", "epoch=3": "epochs?", "output=x": "output_dir?", "note=mine": "note is"}
    overrides |= {"lora_rank=4": "model.lora_rank?", "metric_logger.logdir=x": "metric_logger.log_dir?"}
    overrides |= {"checkpointer.adapter_checkpoint=adapter_model.pt": "doesn't start from it"}
    lines = ["epoch: 3", "max_grad_norm: 1.0", "scheduler: linear", "dtpye: fp32", "teacher: {_component_: a.b}"]
    refused = [(request("", override), advice) for override, advice in overrides.items()]
    refused += [(request(line), line.split(":")[0] + " is not a key") for line in lines]
    refused += [(request("rank: &rank 3", "rank=5", rank="*rank"), "rank is not a key")]
    for (_, advice), answer in zip(refused, tune.probe(each for each, _ in refused), strict=True):
        assert advice in answer["error"]

    harmless = ["compile=True", "fsdp_cpu_offload=True", "tensor_parallel_dim=2", "metric_logger.project=mine"]
    accepted = [request("description: A first try", *harmless)]
    for alias, holder in [("*rank", "defaults: {rank: &rank 3}"), ("${defaults.rank}", "defaults: {rank: 3}")]:
        accepted += [request(holder, rank=alias), request(holder, "model.lora_rank=5", rank=alias)]
    assert [answer["config"]["model"]["lora_rank"] for answer in tune.probe(accepted)] == [64, 3, 5, 3, 5]


def test_secrets_stray_files_and_home_paths_stay_out_of_the_output(tune, graft, command, llama, tmp_path, out):
    home = tmp_path / "someone"
    base = shutil.copytree(llama, home / "base")
    for name in ["token.txt", "notes/private.jsonl", "original/token.txt"]:
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text("hush-file")
    (base / "LICENSE").write_text("licence")
    for name, key in [("config.json", "_name_or_path"), ("tokenizer_config.json", "name_or_path")]:
        (base / name).write_text(json.dumps(json.loads((base / name).read_text()) | {key: str(base)}))
    logger = ["metric_logger=torchtune.training.metric_logging.CometLogger", "metric_logger.project=orchard"]
    logger += ["metric_logger.api_key=hush-key", "metric_logger.uri=https://me:${password}@x", "password=hush-word"]
    logger += ["metric_logger.settings.pat=${oc.env:PAT}"]
    result = tune(*command(*logger, model=base), HOME=str(home), PAT="hush-variable")

    assert "hush" not in result.stdout + result.stderr and "orchard" in result.stderr
    assert not [name for name, content in contents(out).items() if b"hush" in content]
    published = contents(out / "epoch_0")
    assert published["LICENSE"] == b"licence" and "original/tokenizer.model" in published
    assert not [name for name, content in published.items() if str(home).encode() in content]
    assert tune("validate", out / "torchtune_config.yaml").stdout == "Config is well-formed!\n"
    assert "hush" not in tune(*command("--api-key=hush"), status=BAD_INPUT).stderr
    with pytest.MonkeyPatch.context() as patch:  # Graft still finds the adapter's base.
        patch.setenv("HOME", str(home))
        graft.probe([1, 2, 3], adapter=out / "epoch_0")


def test_an_earlier_run_is_never_replaced(tune, command, out):
    tune(*command("epochs=3"))
    (out / "epoch_0/notes.txt").write_text("mine")
    (out / "epoch_2/notes.txt").write_text("mine too")
    before = contents(out)
    for overrides in [["epochs=3"], ["epochs=1"], ["epochs=4"], ["epochs=3", "optimizer.lr=1e-2"]]:
        assert "already holds" in tune(*command(*overrides), status=BAD_INPUT).stderr
    error = tune(*command("epochs=3", "optimizer.lr=1e-2", "resume_from_checkpoint=True"), status=BAD_INPUT).stderr
    assert "optimizer.lr was" in error and "torchtune_config.yaml" in error
    assert contents(out) == before

    # A longer run has another last epoch. The old one is kept, where no search for the newest finds it.
    old = contents(out / "epoch_2")
    tune(*command("epochs=4", "resume_from_checkpoint=True"))
    assert contents(out / "superseded-epoch_2") == old and (out / "epoch_0/notes.txt").exists()
    assert sorted(path.name for path in out.glob("epoch_*")) == [f"epoch_{epoch}" for epoch in range(4)]


def test_a_message_names_config_keys_and_leaves_a_path_as_it_is(tune, command, tmp_path):
    folder = tmp_path / "--lr --output --resume"
    tune(*command("epochs=2", f"output_dir={folder}"))
    changes = ["optimizer.lr=1e-2", "clip_grad_norm=0.5", "resume_from_checkpoint=True"]
    error = tune(*command("epochs=2", f"output_dir={folder}", *changes), status=BAD_INPUT).stderr.splitlines()[-1]
    assert error.startswith(f"error: {folder}/") and "--" not in error.replace(str(folder), "")
    assert "optimizer.lr was" in error and "clip_grad_norm was" in error


@pytest.mark.parametrize("name", ["epoch_7/notes.txt", "torchtune_config.yaml"])
def test_a_users_file_is_not_overwritten(tune, command, out, name):
    (out / name).parent.mkdir(parents=True)
    (out / name).write_text("mine")
    tune(*command(), status=BAD_INPUT)
    assert contents(out) == {name: b"mine"}


@pytest.mark.parametrize("stop", ["SIGTERM", "killed before the first state"])
def test_a_restarted_pod_resumes_with_the_same_command(tune, command, llama, tmp_path, out, stop):
    base = shutil.copytree(llama, tmp_path / "base")
    words = command("epochs=12", model=base)
    tune(*words)
    expected = contents(out / "epoch_11")
    if stop == "SIGTERM":
        shutil.rmtree(out)
        with subprocess.Popen([tune.program, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            wait_for((out / "epoch_0").exists, "the first epoch")
            process.terminate()
        assert process.returncode == 128 + signal.SIGTERM
    else:
        for folder in [*out.glob("recipe_state/checkpoint-*"), *set(out.glob("epoch_*")) - {out / "epoch_0"}]:
            shutil.rmtree(folder)
    shutil.rmtree(out / "logs")
    (out / "epoch_0/notes.txt").write_text("mine")

    tune(*words)
    assert (read_log(out)[0]["step"] > 3) == (stop == "SIGTERM")
    assert contents(out / "epoch_11") == expected
    assert (out / "epoch_0/notes.txt").exists() and not list(out.glob("superseded*"))


@pytest.mark.parametrize("recipe", [(*LORA, *FAST), FULL], ids=["lora", "full"])
def test_the_base_may_vanish_during_a_run(tune, command, llama, tmp_path, out, recipe):
    base = shutil.copytree(llama, tmp_path / "base")
    words = [tune.program, *command("epochs=12", model=base, recipe=recipe)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        wait_for((out / "epoch_0").exists, "the first epoch")
        shutil.rmtree(base)
        assert not (out / "epoch_11").exists()
    assert process.returncode == 0 and contents(out / "epoch_11").keys() == contents(out / "epoch_0").keys()


def test_a_disk_that_is_too_small_stops_the_run_before_it_starts(tune, command, tmp_path, out):
    model = make_llama(tmp_path / "wide", vocab_size=40_000)
    epochs = min(10**6, 2 * shutil.disk_usage(tmp_path).free // (model / "model.safetensors").stat().st_size)
    words = [tune.program, *command(f"epochs={epochs}", model=model)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: process.poll() is not None or (out / "epoch_0").exists(), "the refusal")
        process.kill()  # Otherwise it would fill the disk.
        assert "but the run needs" in process.stderr.read()
    assert process.returncode == BAD_INPUT and not list(out.glob("epoch_*"))


def test_an_epoch_is_taken_wherever_an_adapter_is(build, tune, graft, command, llama, tmp_path, out, rows_file):
    tune(*command("model.quantize_base=True"))
    epoch = out / "epoch_0"
    losses = [
        graft.json("eval", data=rows_file, precision="fp32", **{key: epoch})["loss"] for key in ("model", "adapter")
    ]
    assert losses[0] == pytest.approx(
        losses[1], abs=1e-4
    )  # The merged weights are NF4's, and so is the adapter's base.
    graft("train", model=llama, init_adapter=epoch, data=rows_file, dry_run=True)
    graft("export", adapter=epoch, to="vllm", output=tmp_path / "exported")
    assert (tmp_path / "exported/adapter_model.safetensors").exists()
    with serve(build, llama, {"tuned": epoch}, quantization="nf4", threads=1, kv_cache_memory_bytes="16MiB") as server:
        replies = [server.complete([1, 5, 9], name, max_tokens=1, logprobs=1) for name in (None, "tuned")]
    assert replies[0].logprobs.token_logprobs != replies[1].logprobs.token_logprobs
