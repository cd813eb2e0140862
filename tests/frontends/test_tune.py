"""`tune` as its users meet it: commands, refusals, notices, resuming, ranks, and loading what it saves."""

import json
import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import yaml
from harness import IDS, load_model
from hub_user import TOKEN, User, contents
from mock_hub import Hub
from safetensors.torch import load_file
from torchtune_harness import alpaca_rows, make_llama, make_qwen, model_overrides, read_log, write_parquet

BAD_INPUT = 2
LORA = ["lora_finetune_single_device", "--config", "llama3_2/1B_lora_single_device"]
FULL = ["full_finetune_single_device", "--config", "llama3_2/1B_full_single_device"]
FAST = ["optimizer.lr=3e-3", "lr_scheduler.num_warmup_steps=1", "model.lora_rank=4", "model.lora_alpha=12"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_parquet(tmp_path_factory.mktemp("data") / "train.parquet", alpaca_rows(12))


@pytest.fixture
def job(llama, rows, tmp_path):
    """The overrides of a run of three steps."""

    def overrides(output="out", model=llama):
        data = ["dataset=torchtune.datasets.instruct_dataset", "dataset.source=parquet", f"dataset.data_files={rows}"]
        steps = ["batch_size=2", "gradient_accumulation_steps=2", "dtype=fp32"]
        return [*model_overrides(model), *data, *steps, f"output_dir={tmp_path / output}"]

    return overrides


def test_a_copied_config_is_printed_validated_edited_and_run(tune, job, tmp_path):
    file = tmp_path / "new/mine.yaml"
    assert "--make-parents" in tune("cp", LORA[2], file, status=BAD_INPUT).stderr
    tune("cp", LORA[2], file.with_suffix(""), "--make-parents")
    assert tune("cat", file).stdout == tune("cat", LORA[2]).stdout == file.read_text()
    config = yaml.safe_load(tune("cat", file, "--sort").stdout)
    assert list(config) == sorted(config) and config["optimizer"]["lr"] == 3e-4

    file.write_text(file.read_text().replace("lora_rank: 64", "lora_rank: ${rank}") + "rank: 3\n")
    tune("cp", "-n", LORA[2], file)
    assert tune("validate", file).stdout == "Config is well-formed!\n"
    result = tune("run", LORA[0], "--config", file, *job(), "rank=5", "dtype=bf16", CUDA_VISIBLE_DEVICES="")
    assert json.loads((tmp_path / "out/epoch_0/adapter/adapter_config.json").read_text())["r"] == 5
    assert yaml.safe_load((tmp_path / "out/torchtune_config.yaml").read_text())["model"]["lora_rank"] == "${rank}"
    merged = load_file(tmp_path / "out/epoch_0/model-00001-of-00001.safetensors")
    assert {tensor.dtype for tensor in merged.values()} == {torch.bfloat16}
    for text in ["training on the CPU", "never reaches its rate", "1|3|Loss: "]:
        assert text in result.stderr
    (log,) = (tmp_path / "out/logs").iterdir()
    assert f"Writing logs to {log}" in result.stdout
    assert re.fullmatch(r"(Step \d \| loss:\S+ lr:\S+ tokens_per_second_per_gpu:\S+ \n){3}", log.read_text())

    file.write_text(file.read_text().replace("lora_dropout", "lora_droput"))
    assert "model.lora_dropout" in tune("validate", file, status=BAD_INPUT).stderr


def test_a_config_as_editors_save_it(tune, tmp_path):
    text = tune("cat", LORA[2]).stdout
    readable = [text.encode(), text.encode("utf-8-sig"), text.replace("\n", "\r\n").encode("utf-16")]
    readable += [text.replace("\n", end).encode() for end in ("\r\n", "\r")]
    slips = {"not tabs": text.replace("  ", "\t"), "no-break": text.replace(": ", ":\xa0"), "```": f"```\n{text}```\n"}
    files = readable + [slip.encode() for slip in slips.values()]
    for number, content in enumerate(files):
        (tmp_path / str(number)).write_bytes(content)
    answers = tune.probe({"arguments": [*LORA[:2], str(tmp_path / str(number))]} for number in range(len(files)))
    assert "config" in answers[0] and answers[: len(readable)] == [answers[0]] * len(readable)
    for cause, answer in zip(slips, answers[len(readable) :], strict=True):
        assert cause in answer["error"]


def test_a_config_that_would_be_vast_is_refused(tune):
    def doubling(first, twice):
        return f"k0: {first}\n" + "".join(f"k{i + 1}: {twice.format(i, i + 1)}\n" for i in range(40))

    long = "x" * 100_000
    texts = [doubling("&k0 1", "&k{1} [*k{0}, *k{0}]"), f"a: &a {long}\nb: [{'*a, ' * 1000}]", "a: " + "[" * 100_000]
    texts += [doubling(long, "${{k{0}}}${{k{0}}}"), f"a: {{? {long} : 1}}\nb: {['${a}'] * 1000}"]
    causes = ["too large", "too large", "not valid YAML", "too large", "too large"]
    for cause, answer in zip(causes, tune.probe({"yaml": text, "arguments": []} for text in texts), strict=True):
        assert cause in answer["error"]


def test_a_nul_in_a_config_is_named(tune):
    (answer,) = tune.probe([{"yaml": '"\\0": ???', "arguments": []}])
    assert "has a NUL character" in answer["error"]


def test_a_link_out_of_the_base_is_not_copied_to_an_epoch(tune, job, llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "base")
    (tmp_path / "home").mkdir()
    (tmp_path / "home/key").write_text("secret")
    (base / "LICENSE").write_text("licence")
    (base / "NOTICE").symlink_to(tmp_path / "home/key")
    (base / "home").symlink_to(tmp_path / "home")
    assert "NOTICE: is a link out of its folder" in tune("run", *LORA, *job(model=base)).stderr
    copied = contents(tmp_path / "out/epoch_0")
    assert copied["LICENSE"] == b"licence" and b"secret" not in copied.values()


def test_download(build, tmp_path):
    files = {name: name.encode() for name in ["config.json", "tokenizer.json", "original/tokenizer.model"]}
    with Hub() as hub:
        hub.publish("acme/tiny", files | {"model.safetensors": b"weights", "original/consolidated.00.pth": b"unread"})
        hub.token = TOKEN
        user = User((build / "bin/tune").resolve(), tmp_path, hub)
        words = ["download", "acme/tiny", "--output-dir", "model"]
        assert "HF_TOKEN" in user.command(*words, status=BAD_INPUT)
        assert "only huggingface" in user.command(*words, "--source", "kaggle", status=BAD_INPUT)
        user.command(*words, "--hf-token", TOKEN, "--ignore-patterns", "*.safetensors")
        assert not (tmp_path / "model/model.safetensors").exists()
        user.command(*words, f"--hf-token={TOKEN}")
        assert "warning" not in user.log and len(hub.downloads()) == len(files) + 1
    found = {name: content for name, content in contents(tmp_path / "model").items() if not name.startswith(".")}
    assert json.loads(found.pop("original_repo_id.json")) == {"repo_id": "acme/tiny"}
    assert found == files | {"model.safetensors": b"weights"}
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_stock_configs_take_their_data_from_the_hub(tune, llama, rows, tmp_path, monkeypatch):
    def request(recipe, *overrides):
        overrides = [*model_overrides(llama), "batch_size=2", "gradient_accumulation_steps=2", *overrides]
        return {"arguments": [*recipe, *overrides], "ranks": 1}

    cleaned = {"alpaca_data_cleaned.json": json.dumps(alpaca_rows(12)).encode(), "README.md": b"card"}
    original = {"data/train-00000-of-00001-a09b.parquet": rows.read_bytes(), "data/test-0.parquet": b"unread"}
    with Hub() as hub:
        hub.publish("yahma/alpaca-cleaned", cleaned, kind="datasets")
        hub.publish("tatsu-lab/alpaca", original, kind="datasets")
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        local = request(LORA, "dataset.source=parquet", f"dataset.data_files={rows}")
        expected, *answers = tune.probe([local, request(LORA), request(FULL)])
    assert len(expected["steps"]) == 3 and answers == [expected, expected]


REFUSED = """model.rope_base=1 model.lora_rank=0 model=torchtune.models.gemma.lora_gemma_2b optimizer=torch.optim.SGD
optimizer.amsgrad=True optimizer.momentum=0.9 loss=torchtune.modules.loss.ForwardKLLoss loss.ignore_index=0
loss.label_smoothing=0.1 lr_scheduler=torch.optim.lr_scheduler.StepLR lr_scheduler.last_epoch=3 dtype=fp16 device=mps
tokenizer.prompt_template=torchtune.data.ChatMLTemplate tokenizer.truncation_type=left dataset.filter_fn=mine
dataset=torchtune.datasets.samsum_dataset dataset.masking_strategy=train_on_last dataset.packed=True collate_fn=mine
checkpointer=torchtune.training.FullModelMetaCheckpointer checkpointer.safe_serialization=False quantizer=mine
context_parallel_dim=2 resize_token_embeddings=True batch_size=two clip_grad_norm=0""".split()  # noqa: SIM905


def test_keys_that_would_change_the_result_are_refused_by_name(tune):
    answers = tune.probe({"arguments": [*LORA, override]} for override in REFUSED)
    for override, answer in zip(REFUSED, answers, strict=True):
        assert answer.get("error", "").startswith(override.split("=")[0]), override


def test_what_runs_otherwise_has_a_notice(tune):
    cases = [LORA, FULL, [*LORA, "model.use_dora=True"]]
    plain, full, dora = (answer["notices"] for answer in tune.probe({"arguments": each} for each in cases))
    assert plain == []
    assert [notice.split(":")[0] for notice in full] == ["optimizer", "optimizer_in_bwd"]
    assert all("AdamW" in notice for notice in full)
    assert "PEFT's" in dora[0]


def test_the_grammar(tune):
    distributed = ["lora_finetune_distributed", "--config", "llama3_2/1B_lora"]
    errors = {
        "does not support distributed": ["--nproc_per_node", "2", *LORA],
        "--config is required": LORA[:1],
        "not a supported recipe": ["ppo_full_finetune_single_device", *LORA[1:]],
        "is for the full recipes": [*LORA[:2], FULL[2]],
        "key=value": [*LORA, "--epochs", "2"],
        "no such key": [*LORA, "~absent"],
        "can't change its number": ["--nnodes=1:4", *distributed],
        "needs --rdzv_endpoint": ["--nnodes=2", *distributed],
    }
    for text, answer in zip(errors, tune.probe({"arguments": each} for each in errors.values()), strict=True):
        assert text in answer["error"]
    prompt = "Rule #1: x = y, always"  # Kubeflow's SDK sends it unquoted.
    overrides = [
        "dataset=torchtune.datasets.instruct_dataset",
        "dataset.source=a",
        f"dataset.new_system_prompt={prompt}",
    ]
    (answer,) = tune.probe([{"arguments": [*LORA, *overrides]}])
    assert answer["config"]["dataset"]["new_system_prompt"] == prompt


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model.apply_lora_to_output=True", "is tied"),
        ("output_dir={model}/out", "is inside checkpointer.checkpoint_dir"),
        ("batch_size=7", "can't fill one step"),
        ("dataset.column_map={{'input': 'question', 'output': 'output'}}", 'has no "question"'),
        ("tokenizer.path={model}/config.json", "tokenizer.path="),
    ],
)
def test_a_run_is_refused_before_it_writes(tune, job, llama, tmp_path, override, expected):
    assert expected in tune("run", *LORA, *job(), override.format(model=llama), status=BAD_INPUT).stderr
    assert not (tmp_path / "out").exists() and not (llama / "out").exists()


@pytest.mark.parametrize("recipe", [[*LORA, *FAST], FULL], ids=["lora", "full"])
def test_a_resumed_run_ends_as_an_unbroken_one(tune, job, tmp_path, recipe):
    """A finished run keeps the state of its last epoch but one, as one that was killed in the last would."""
    command = ["run", *recipe, *job(), "epochs=2"]
    tune(*command)
    expected, log = contents(tmp_path / "out/epoch_1"), read_log(tmp_path / "out")
    for name in ["epoch_1", "logs"]:
        shutil.rmtree(tmp_path / "out" / name)
    tune(*command, "resume_from_checkpoint=True")
    assert contents(tmp_path / "out/epoch_1") == expected
    assert [line["loss"] for line in read_log(tmp_path / "out")] == [line["loss"] for line in log[3:]]


@pytest.mark.parametrize("case", ["qdora", "full", "tensor parallel", "two nodes"])
def test_two_ranks_train_as_one_does(tune, job, tmp_path, case):
    method = "lora" if case in ("qdora", "two nodes") else "full"
    recipe = [f"{method}_finetune_distributed", "--config", f"llama3_2/1B_{method}"]
    recipe += FAST if method == "lora" else ["optimizer.lr=3e-4", "optimizer.eps=1e-4"]
    recipe += ["model.use_dora=True", "model.quantize_base=True"] if case == "qdora" else []
    tune("run", *recipe, *job("one"))
    two = [*recipe, *job("two"), "tensor_parallel_dim=2" if case == "tensor parallel" else "batch_size=1"]
    if case == "two nodes":
        with socket.create_server(("127.0.0.1", 0)) as free:
            endpoint = f"--rdzv_endpoint=127.0.0.1:{free.getsockname()[1]}"
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda rank: tune("run", endpoint, *two, PET_NNODES="2", PET_NODE_RANK=rank), "01"))
    else:
        tune("run", "--nproc_per_node", 2, *two)
    losses = [[line["loss"] for line in read_log(tmp_path / run)] for run in ("one", "two")]
    assert len(losses[0]) == 3 and losses[1] == pytest.approx(losses[0], abs=1e-4)
    one, other = (load_file(tmp_path / run / "epoch_0/model-00001-of-00001.safetensors") for run in ("one", "two"))
    torch.testing.assert_close(other, one, atol=2e-5, rtol=0)


def test_the_options_of_torchtunes_last_source(tune, job, llama, rows, tmp_path):
    """A user's file with a list of data sets, validation, metrics on standard output, and only the adapter saved."""
    config = yaml.safe_load(tune("cat", LORA[2]).stdout)
    part = {"_component_": "torchtune.datasets.alpaca_dataset", "source": "parquet", "data_files": str(rows)}
    config["dataset"] = [part | {"split": "train[:3]"}, part | {"split": "train[3:4]"}]
    config |= {"dataset_val": part | {"split": "train[-1:]"}, "run_val_every_n_steps": 1, "batch_size": 2}
    config |= {"gradient_accumulation_steps": 1, "save_adapter_weights_only": True, "output_dir": str(tmp_path)}
    config["metric_logger"] = {"_component_": "torchtune.training.metric_logging.StdoutLogger"}
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(config))
    result = tune("run", *LORA[:2], tmp_path / "mine.yaml", *model_overrides(llama))
    assert re.findall(r"Step (\d) \| (\w+):", result.stdout) == [(n, k) for n in "12" for k in ("loss", "val_loss")]
    assert [path.name for path in (tmp_path / "epoch_0").glob("*.safetensors")] == ["adapter_model.safetensors"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen dora"])
def test_the_ways_to_load_an_epoch(tune, graft, job, llama, tmp_path, family):
    """What docs/torchtune.md says. Qwen with DoRA is where torchtune's own PEFT export is wrong."""
    base, recipe = llama, LORA
    if family != "llama":
        base = make_qwen(tmp_path / "base", shard_size="1MB")
        recipe = [*LORA[:2], "qwen2_5/1.5B_lora_single_device", "model.use_dora=True"]
    tune("run", *recipe, *FAST, "model.lora_attn_modules=[q_proj,k_proj]", *job(model=base))
    epoch = tmp_path / "out/epoch_0"
    assert len(list(epoch.glob("model*.safetensors"))) == len(list(base.glob("*.safetensors")))

    def logits(model):
        with torch.no_grad():
            return model(torch.tensor([IDS])).logits[0]

    trained = logits(peft.PeftModel.from_pretrained(load_model(base), epoch / "adapter"))
    assert (logits(load_model(base)) - trained).abs().max() > 0.1
    for model in [load_model(epoch), peft.AutoPeftModelForCausalLM.from_pretrained(epoch / "adapter")]:
        torch.testing.assert_close(logits(model), trained, atol=1e-4, rtol=0)

    for options in [{"model": epoch}, {"adapter": epoch}, {"model": base, "adapter": epoch}]:
        torch.testing.assert_close(graft.probe(IDS, **options)["logits"], trained, atol=1e-4, rtol=0)
    for adapter in [epoch, epoch / "adapter"]:  # These would apply it twice.
        assert "other weights" in graft("generate", BAD_INPUT, model=epoch, adapter=adapter, prompt="a").stderr
