"""What users rely on in runs that learn from preferences, a teacher or rewards."""

import json
import math
import os
import signal
import subprocess

import pytest
import transformers
from harness import edit_config, make_adapter, make_model, read_metrics, result_of, write_rows
from objective_harness import (
    REWARD,
    STOPS,
    add_tokenizer,
    make_answers,
    make_chat_model,
    make_labelled,
    make_pairs,
    make_prompts,
    reward_calls,
    write_reward,
)
from safetensors.torch import load_file
from serving_harness import wait_for
from tiny_configs import FAMILIES


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def options_for(model, tmp_path):
    def options(objective, rows=None, **more):
        usual = {
            "kto": make_labelled(12),
            "grpo": make_prompts(12),
            "distill": make_answers(6) + make_prompts(6, seed=1),
        }
        data = write_rows(tmp_path / "rows.jsonl", rows or usual.get(objective, make_pairs(12)))
        made = {"model": model, "data": data, "objective": objective, "output": tmp_path / "run", "precision": "fp32"}
        made |= {"max_steps": 4, "batch_size": 3, "lr": 1e-3, "warmup_steps": 0}
        if objective in ("grpo", "distill"):
            made["max_completion_length"] = 12
        if objective == "grpo":
            made |= {"reward": more.get("reward") or write_reward(tmp_path), "num_generations": 3}
        if objective == "distill" and "teacher" not in more:
            made["teacher"] = make_chat_model(tmp_path / "teacher", "qwen2")
        return made | more

    return options


def weights(run):
    return load_file(next(run.glob("*model.safetensors")))


def test_a_continued_adapter_is_its_own_reference_and_trains(graft, model, options_for, tmp_path):
    start = make_adapter(tmp_path / "start", model, 0.2, lora_dropout=0.5)
    options = options_for("dpo", init_adapter=start, schedule="constant")
    graft("train", **options)
    first = read_metrics(tmp_path / "run")[0]
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-9) and first["rewards/accuracies"] == 0
    assert all((tensor != weights(start)[name]).any() for name, tensor in weights(tmp_path / "run").items())

    graft("train", **options | {"output": tmp_path / "parts", "max_steps": 2})
    graft("train", **options | {"output": tmp_path / "parts", "resume": True})
    assert result_of(tmp_path / "parts") == result_of(tmp_path / "run")


@pytest.mark.parametrize("method", ["lora", "qdora", "full"])
def test_the_first_loss_is_ln_2_at_the_default_precision(graft, options_for, tmp_path, method):
    graft("train", **options_for("dpo", method=method, precision=None, max_steps=1, add_tokens="<new>"))
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


CUTS = {
    "micro-batches": {"micro_batch_tokens": 1, "recompute_blocks": 1},
    "data parallel": {"nproc": 2},
    "tensor parallel": {"nproc": 2, "tensor_parallel_size": 2, "overlap": "hybrid"},
}
SETTINGS = {"dpo": {"loss_type": ["sigmoid", "sft"], "lora_dropout": 0.1}, "grpo": {"beta": 0.1, "num_iterations": 2}}


@pytest.mark.parametrize("objective", ["dpo", "kto", "orpo", "distill", "grpo"])
def test_the_result_doesnt_depend_on_how_a_step_is_cut(graft, options_for, tmp_path, objective):
    options = options_for(objective, eval_split=0.25, **SETTINGS.get(objective, {}))
    graft("train", **options)
    expected = read_metrics(tmp_path / "run", "step")
    for name, cut in CUTS.items():
        graft("train", **options | cut | {"output": tmp_path / name})
        for ours, theirs in zip(read_metrics(tmp_path / name, "step"), expected, strict=True):
            # An untrained adapter's margins are 0 but for rounding, which then decides the accuracy.
            keys = theirs.keys() - {"seconds", "rewards/accuracies", "eval_rewards/accuracies"}
            assert {key: ours[key] for key in keys} == pytest.approx(
                {key: theirs[key] for key in keys}, rel=1e-3, abs=1e-4
            ), name


@pytest.mark.sampled
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_samples_from_what_it_trains(graft, options_for, tmp_path, family):
    """Greedy rollouts after a large step are the saved adapter's replies, with the weights prepared for training."""
    model = make_chat_model(tmp_path / "model", family)
    before = (model / "model.safetensors").read_bytes()
    prompts = make_prompts(3)
    options = options_for("grpo", prompts, model=model, lr=0.02, max_steps=1, beta=0.1, precision="int16")
    graft("train", **options)
    greedy = options | {"output": tmp_path / "greedy", "init_adapter": tmp_path / "run", "top_k": 1, "no_shuffle": True}
    graft("train", **greedy)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    sampled = [tokenizer.decode(ids, skip_special_tokens=True) for ids in reward_calls(tmp_path)[-1]["ids"][::3]]
    lines = graft("generate", adapter=tmp_path / "run", data=options["data"], max_tokens=12).stdout.splitlines()
    replies = [json.loads(line)["prediction"] for line in lines]
    assert sum(ours == theirs for ours, theirs in zip(sampled, replies, strict=True)) >= 2, (sampled, replies)
    assert (model / "model.safetensors").read_bytes() == before
    graft("train", **options_for("dpo", model=model, output=tmp_path / "dpo", max_steps=1))
    assert read_metrics(tmp_path / "dpo")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


@pytest.mark.parametrize("method", ["lora", "dora", "qlora", "full"])
def test_rollouts_come_from_the_live_weights(graft, model, options_for, tmp_path, method):
    """The student samples greedily, so the last validation's divergence is that of the saved model's own replies."""
    options = options_for("distill", make_prompts(6), method=method, top_k=1, lr=0.02 if method != "full" else 3e-3)
    options["eval_data"] = options["data"]
    result = graft.json("train", **options)
    start = {"model": tmp_path / "run"} if method == "full" else {"init_adapter": tmp_path / "run"}
    again = graft.json("train", **options | start | {"output": tmp_path / "again", "max_steps": 1, "lr": 0})
    assert again["start_eval_loss"] == pytest.approx(result["eval_loss"], rel=1e-4)
    assert abs(result["eval_loss"] - result["start_eval_loss"]) > 0.05


def test_the_sampler_and_the_trainer_use_one_distribution(graft, options_for, tmp_path):
    """The sampler's entropy is the mean of its tokens' -log p, which transformers must find at that temperature."""
    options = options_for("grpo", make_prompts(1), temperature=0.6, max_steps=1)
    graft("train", **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options["model"])
    reference = transformers.AutoModelForCausalLM.from_pretrained(options["model"])
    (call,) = reward_calls(tmp_path)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": call["prompts"][0]}], add_generation_prompt=True
    )["input_ids"]
    losses = []
    for ids in call["ids"]:
        logits = reference(reference.lm_head.weight.new_tensor([prompt + ids]).long()).logits[0, len(prompt) - 1 : -1]
        losses += (-(logits / 0.6).log_softmax(1)[range(len(ids)), ids]).tolist()
    assert read_metrics(tmp_path / "run")[0]["entropy"] == pytest.approx(sum(losses) / len(losses), abs=1e-4)


def test_completions_end_at_every_stop_token(graft, options_for, tmp_path):
    graft("train", **options_for("grpo", max_completion_length=40))
    completions = [ids for call in reward_calls(tmp_path) for ids in call["ids"]]
    assert not {token for ids in completions for token in ids[:-1]} & set(STOPS)
    assert len({ids[-1] for ids in completions if len(ids) < 40}) > 2


def test_a_run_with_nothing_to_learn_from_says_so(graft, options_for, tmp_path):
    model = add_tokenizer(make_model(tmp_path / "model", "llama"), stops=[2])
    result = graft(
        "train", **options_for("grpo", make_answers(6), model=model, reward="exact", max_completion_length=2)
    )
    assert "no group's rewards vary" in result.stderr and "--max-completion-length" in result.stderr
    assert all(line["grad_norm"] == 0 and line["frac_reward_zero_std"] == 1 for line in read_metrics(tmp_path / "run"))


def test_none_is_left_out_and_isnt_scored_as_zero(graft, options_for, tmp_path):
    reward = write_reward(
        tmp_path, "async def some(completions): return [-1, -1, None] * (len(completions) // 3)", "some"
    )
    graft("train", **options_for("grpo", reward=reward))
    assert all(line["grad_norm"] == 0 and line["reward"] == -1 for line in read_metrics(tmp_path / "run"))


def test_a_reward_function_gets_trls_arguments(graft, options_for, tmp_path):
    (tmp_path / "neighbour.py").write_text("SCALE = 2")
    code = """
from neighbour import SCALE

def check(prompts, completions, completion_ids, level, trainer_state, log_metric, log_extra, **rest):
    print("to standard output")
    assert prompts == [[{"role": "user", "content": "Hi"}]] * 3 + [[{"role": "user", "content": "Ho"}]] * 3 and not rest
    assert level == [1] * 3 + [None] * 3 and all(each[0]["role"] == "assistant" for each in completions)
    log_metric("step", trainer_state.global_step)
    log_extra("size", [len(ids) for ids in completion_ids])
    return [SCALE * (i == 0) for i in range(6)]
"""
    rows = [
        {"prompt": [{"role": "user", "content": "Hi"}], "level": 1},
        {"prompt": [{"role": "user", "content": "Ho"}]},
    ]
    rewards = [write_reward(tmp_path, code, "check"), "regex:^"]
    graft.json("train", **options_for("grpo", rows, reward=rewards, reward_weights=[3, 0.5], no_shuffle=True))
    lines = read_metrics(tmp_path / "run")
    assert [line["logged/step"] for line in lines] == [0, 1, 2, 3]
    assert (lines[0]["reward"], lines[0]["rewards/regex/mean"]) == pytest.approx((1.5, 1))
    group = json.loads((tmp_path / "run" / "completions.jsonl").read_text().splitlines()[0])["completions"]
    assert [each["reward"] for each in group] == [6.5, 0.5, 0.5] and "size" in group[0]["extra"]


FAULTS = {
    "raises": ("1 / 0", "ZeroDivisionError: division by zero (at"),
    "hangs": ("time.sleep(600)", "--reward-timeout"),
    "exits": ("os._exit(1)", "Python ended"),
    "is infinite": ("float('inf')", "neither a finite number nor None"),
}


@pytest.mark.parametrize(("fault", "ranks"), [*((fault, None) for fault in FAULTS), ("raises", 2)])
def test_a_failing_reward_stops_the_run_with_a_checkpoint_and_the_row(graft, options_for, tmp_path, fault, ranks):
    code = "import os, time\ndef judge(prompts, completions): "
    code += "return [{} if p == 'bad' else len(c) for p, c in zip(prompts, completions)]"
    rows = make_prompts(12)
    rows[7]["prompt"] = "bad"
    options = options_for(
        "grpo",
        rows,
        reward=write_reward(tmp_path, code.format(FAULTS[fault][0]), "judge"),
        no_shuffle=True,
        nproc=ranks,
    )
    error = graft("train", 1, reward_timeout=3, **options).stderr
    assert FAULTS[fault][1] in error and "rows.jsonl:8" in error and (tmp_path / "run" / "checkpoint-2").is_dir()
    assert ("rows.jsonl:7" in error) == (fault in ("hangs", "exits"))

    write_reward(tmp_path, code.format(0))
    graft("train", resume=True, **options)
    graft("train", **options | {"output": tmp_path / "whole"})
    assert result_of(tmp_path / "run") == result_of(tmp_path / "whole")


@pytest.mark.parametrize(("stop", "iterations"), [(signal.SIGKILL, 1), (signal.SIGKILL, 2), (signal.SIGTERM, 3)])
def test_a_killed_run_resumes_to_the_same_bits(graft, options_for, tmp_path, stop, iterations):
    gate = "\n    while others['trainer_state'].global_step >= 6"
    gate += " and pathlib.Path(__file__ + '.hold').exists(): time.sleep(0.01)"
    code = "import time\n" + REWARD.replace("**others):", "**others):" + gate)
    options = options_for(
        "grpo", reward=write_reward(tmp_path, code), max_steps=12, save_every=3, num_iterations=iterations
    )
    options |= {"precision": None, "beta": 0.05, "eval_split": 0.25, "eval_every": 5}
    graft("train", **options | {"output": tmp_path / "whole"})
    (tmp_path / "reward.py.hold").touch()
    metrics = tmp_path / "run" / "metrics.jsonl"
    with subprocess.Popen(graft.command("train", **options), stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: metrics.exists() and '"step":6' in metrics.read_text(), "step 6")
        os.kill(process.pid, stop)
        (tmp_path / "reward.py.hold").unlink()
    assert not (tmp_path / "run" / "adapter_model.safetensors").exists()
    graft("train", resume=True, **options)
    assert result_of(tmp_path / "run") == result_of(tmp_path / "whole")
    assert (tmp_path / "run" / "completions.jsonl").read_text() == (
        tmp_path / "whole" / "completions.jsonl"
    ).read_text()


def test_reports_evaluation_and_export_know_the_objectives(graft, options_for, tmp_path):
    rows = [row | {"prompt": "<b>" + row["prompt"]} for row in make_prompts(12)]
    graft("train", **options_for("grpo", rows, output=tmp_path / "grpo", eval_split=0.25))
    options = options_for("dpo", max_steps=20)
    result = graft.json("train", eval_data=options["data"], **options)
    graft("report", runs=[tmp_path / "grpo", tmp_path / "run"], output=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    for part in ["rewards/accuracies", "rewards/vowels/mean", "Completions of", "Replies of", "&#60;b&#62;"]:
        assert part in page
    assert "<b>" not in page
    for given in (None, options["data"]):
        scores = graft.json("eval", adapter=tmp_path / "run", data=given)
        assert scores["chosen_gained_more"] == result["eval_rewards/accuracies"] > 0.9
    graft("export", adapter=tmp_path / "run", to="merged", output=tmp_path / "merged")
    graft("train", config=tmp_path / "run" / "run.yaml", output=tmp_path / "again")
    assert result_of(tmp_path / "again") == result_of(tmp_path / "run")


def test_a_teacher_may_be_a_run_or_have_a_padded_head(graft, options_for, tmp_path):
    padded = make_chat_model(tmp_path / "padded", vocab_size=256)
    options = options_for("distill", make_answers(6), teacher=padded)
    graft("train", **options)
    graft(
        "train",
        **options
        | {
            "teacher": tmp_path / "run",
            "init_adapter": tmp_path / "run",
            "output": tmp_path / "self",
            "max_steps": 1,
            "lr": 0,
        },
    )
    assert read_metrics(tmp_path / "self")[0]["loss"] == pytest.approx(0, abs=1e-6)

    def swap(tokenizer):
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]

    edit_config(padded, swap, "tokenizer.json")
    assert "the same tokenizer" in graft("train", 2, **options | {"output": tmp_path / "other"}).stderr


@pytest.mark.parametrize(
    ("objective", "options", "message"),
    [
        ("dpo", {"objective": None, "beta": 0.1}, "--beta is for --objective dpo|kto"),
        ("dpo", {"loss_type": "dapo"}, "which has sigmoid"),
        ("dpo", {"loss_type": "hinge", "label_smoothing": 0.1}, "sigmoid and robust"),
        ("dpo", {"beta": 0}, "no effect"),
        ("dpo", {"train_on": "all"}, "leave it out"),
        ("kto", {"batch_size": 1}, "2 or more"),
        ("distill", {"teacher": None}, "needs --teacher"),
        ("distill", {"kd_ratio": 0.5}, "its own samples"),
        ("grpo", {"reward": "length"}, "is not exact, number"),
        ("grpo", {"reward": "number"}, "rows.jsonl:1: has no answer"),
        ("grpo", {"reward": "regex:("}, "not a valid regular expression"),
        ("grpo", {"reward": "nowhere.py:f"}, "no such file"),
        ("grpo", {"reward": f"{os.__file__}:nothing"}, "no such function"),
        ("grpo", {"reward": "python:f"}, "graft.train"),
        ("grpo", {"reward_weights": [1, 2]}, "one for each"),
    ],
)
def test_options_that_cant_work_are_refused_before_the_run(graft, options_for, tmp_path, objective, options, message):
    assert message in graft("train", 2, **options_for(objective) | options).stderr
    assert not (tmp_path / "run").exists()
