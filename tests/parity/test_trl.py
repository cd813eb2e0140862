"""Each objective against TRL's own trainer, on our token ids, from an adapter that isn't zero."""

import itertools
import runpy

import peft
import pytest
import torch
import transformers
from harness import load_model, make_adapter, read_metrics, write_rows
from objective_harness import (
    STOPS,
    make_answers,
    make_chat_model,
    make_labelled,
    make_pairs,
    make_prompts,
    reward_calls,
    sequences_of,
    write_reward,
)
from safetensors.torch import load_file

STEPS, BATCH, RATE = 20, 4, 1e-3
OURS = {"max_steps": STEPS, "batch_size": BATCH, "lr": RATE, "schedule": "linear", "warmup_steps": 0}
OURS |= {"no_shuffle": True, "precision": "fp32"}
THEIRS = {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "learning_rate": RATE, "logging_steps": 1}
THEIRS |= {"bf16": False, "use_cpu": True, "gradient_checkpointing": False, "disable_dropout": True}
THEIRS |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}


@pytest.fixture(scope="module")
def trl():
    """Its trainers send telemetry unless they are told not to."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        import trl.experimental.cpo
        import trl.experimental.gkd
        import trl.experimental.orpo

        yield trl


class Comparison:
    def __init__(self, graft, folder, family="llama", method="lora", adapter=None, **shape):
        self.graft, self.folder, self.method = graft, folder, method
        self.model = make_chat_model(folder / "model", family, **shape)
        self.start = None
        if method != "full":
            self.start = make_adapter(folder / "start", self.model, use_dora="dora" in method, **(adapter or {}))
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)

    def run_graft(self, rows, objective, **options):
        """Returns the rows' sequences."""
        common = {"model": self.model, "data": write_rows(self.folder / "rows.jsonl", rows), "objective": objective}
        self.graft(
            "train", output=self.folder / "run", method=self.method, init_adapter=self.start, **common, **OURS | options
        )
        return sequences_of(self.graft, **common)

    def trainer(self, base, config, rows, overrides=None, arguments=None, **settings):
        from datasets import Dataset

        policy = load_model(self.model, nf4=self.method.startswith("q"))
        if self.start:
            policy = peft.PeftModel.from_pretrained(policy, self.start, is_trainable=True)
        members = {"_prepare_dataset": lambda _, dataset, *rest, **more: dataset} | (overrides or {})
        if "shuffle_dataset" not in settings:
            members["_get_train_sampler"] = lambda trainer, *_: torch.utils.data.SequentialSampler(
                trainer.train_dataset
            )
        return type(base.__name__, (base,), members)(
            model=policy,
            args=config(output_dir=self.folder / "theirs", **THEIRS | settings),
            train_dataset=Dataset.from_list(rows),
            processing_class=self.tokenizer,
            **(arguments or {}),
        )

    def check(self, trainer, *metrics):
        def weights():
            state = peft.get_peft_model_state_dict(trainer.model) if self.start else trainer.model.state_dict()
            return {name: tensor.detach().clone() for name, tensor in state.items()}

        before = weights()
        trainer.train()
        after, run = weights(), self.folder / "run"
        expected = [line for line in trainer.state.log_history if "loss" in line]
        assert len(expected) == STEPS
        for ours, theirs in zip(read_metrics(run), expected, strict=True):
            assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-4), ours
            assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=2e-3, abs=1e-6), ours
            for name in metrics:
                assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-4), (name, ours)
        saved = load_file(run / "adapter_model.safetensors") if self.start else load_model(run).state_dict()
        for name, tensor in saved.items():
            error, change = tensor - after[name], after[name] - before[name]
            assert error.abs().max() <= 1e-3 and error.norm() <= 0.01 * change.norm(), name
        return expected


def pair_rows(sequences):
    sides = [each for each in sequences if each["side"] != "prompt"]
    return [
        {"prompt_ids": chosen["prompt"], "chosen_ids": chosen["answer"], "rejected_ids": rejected["answer"]}
        for chosen, rejected in itertools.batched(sides, 2)
    ]


PAIR_METRICS = ["rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logps/rejected"]
DPO = {
    "sigmoid": {},
    "robust": {"loss_type": ["robust"], "label_smoothing": 0.2},
    "hinge": {"loss_type": ["hinge"], "beta": 0.3},
    "ipo": {"loss_type": ["ipo"], "beta": 0.5},
    "sigmoid_norm": {"loss_type": ["sigmoid_norm"], "beta": 2},
    "with sft": {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.8, 0.3]},
}


@pytest.mark.parametrize("case", DPO)
def test_dpo(graft, trl, tmp_path, case):
    both = Comparison(graft, tmp_path)
    rows = pair_rows(both.run_graft(make_pairs(22), "dpo", micro_batch_tokens=100, **DPO[case]))
    both.check(both.trainer(trl.DPOTrainer, trl.DPOConfig, rows, **DPO[case]), *PAIR_METRICS)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("family", "method", "adapter"),
    [
        ("llama", "dora", {}),
        ("llama", "qlora", {}),
        ("llama", "full", {}),
        ("llama", "lora", {"modules_to_save": ["norm"]}),
        ("gemma3_text", "lora", {}),
        ("lfm2", "lora", {}),
    ],
)
def test_dpo_by_other_methods_and_families(graft, trl, tmp_path, family, method, adapter):
    both = Comparison(graft, tmp_path, family, method, adapter)
    rate = 1e-4 if method == "full" else RATE
    rows = pair_rows(both.run_graft(make_pairs(22), "dpo", lr=rate))
    both.check(both.trainer(trl.DPOTrainer, trl.DPOConfig, rows, learning_rate=rate))


@pytest.mark.parametrize("objective", ["simpo", "cpo", "orpo"])
def test_objectives_without_a_reference(graft, trl, tmp_path, objective):
    both = Comparison(graft, tmp_path)
    settings = {"beta": 0.3}
    if objective != "orpo":
        settings |= {"simpo_gamma": 0.7, "cpo_alpha": 0.5 * (objective == "cpo"), "label_smoothing": 0.1}
    rows = pair_rows(both.run_graft(make_pairs(22), "orpo" if objective == "orpo" else "simpo", **settings))

    def tokenize_row(_, row, model=None):
        prompt = rows[int(row["prompt"])]["prompt_ids"]
        made = {"prompt_input_ids": prompt, "prompt_attention_mask": [1] * len(prompt)}
        for side in ("chosen", "rejected"):
            answer = rows[int(row["prompt"])][f"{side}_ids"]
            made |= {f"{side}_input_ids": prompt + answer, f"{side}_labels": [-100] * len(prompt) + answer}
            made[f"{side}_attention_mask"] = [1] * len(prompt + answer)
        return made

    numbered = [{"prompt": str(i), "chosen": "a", "rejected": "b"} for i in range(len(rows))]
    orpo, cpo = trl.experimental.orpo, trl.experimental.cpo
    kind = (orpo.ORPOTrainer, orpo.ORPOConfig) if objective == "orpo" else (cpo.CPOTrainer, cpo.CPOConfig)
    settings |= {} if objective == "orpo" else {"loss_type": "simpo"}
    own = {"orpo": ["nll_loss", "log_odds_chosen", "log_odds_ratio"], "cpo": ["nll_loss"], "simpo": []}[objective]
    both.check(both.trainer(*kind, numbered, {"tokenize_row": tokenize_row}, **settings), *PAIR_METRICS, *own)


def test_kto(graft, trl, tmp_path):
    both = Comparison(graft, tmp_path)
    settings = {"beta": 0.2, "desirable_weight": 0.8, "undesirable_weight": 1.5}
    sequences = both.run_graft(make_labelled(23), "kto", micro_batch_tokens=60, **settings)
    rows = [
        {"prompt_ids": each["prompt"], "completion_ids": each["answer"], "label": each["side"] == "chosen"}
        | {"KL_completion_ids": step[i - 1]["answer"]}
        for step in itertools.batched(sequences, BATCH)
        for i, each in enumerate(step)
    ]
    log = both.check(
        both.trainer(trl.KTOTrainer, trl.KTOConfig, rows, **settings), "kl", "rewards/chosen", "logps/chosen"
    )
    assert max(line["kl"] for line in log) > 0.1


def make_teacher(folder):
    return make_chat_model(folder / "teacher", "qwen2", hidden_size=96)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_distillation_on_given_answers(graft, trl, tmp_path, beta):
    both, teacher = Comparison(graft, tmp_path), make_teacher(tmp_path)
    sequences = both.run_graft(make_answers(22), "distill", teacher=teacher, beta=beta, micro_batch_tokens=60)
    rows = [{"input_ids": each["input_ids"], "labels": each["labels"]} for each in sequences]
    arguments = {
        "teacher_model": load_model(teacher),
        "data_collator": transformers.DataCollatorForSeq2Seq(both.tokenizer),
    }
    gkd = trl.experimental.gkd
    both.check(both.trainer(gkd.GKDTrainer, gkd.GKDConfig, rows, None, arguments, beta=beta, lmbda=0))


def test_distillation_on_the_students_samples(graft, trl, tmp_path):
    """With one token to choose from, both sample the same text."""
    both, teacher = Comparison(graft, tmp_path), make_teacher(tmp_path)
    settings = {"top_k": 1, "temperature": 0.7, "max_completion_length": 12}
    rows = make_prompts(24)
    both.run_graft(rows, "distill", teacher=teacher, **settings)
    chats = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    arguments = {"teacher_model": load_model(teacher)}
    trainer = both.trainer(
        trl.DistillationTrainer, trl.DistillationConfig, chats, None, arguments, shuffle_dataset=False, **settings
    )
    both.check(trainer, "completions/mean_length")


GRPO = {
    "dapo": {},
    "grpo": {"loss_type": "grpo", "beta": 0.1, "temperature": 0.6},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "clipped": {"num_iterations": 2, "epsilon": 0.05, "epsilon_high": 0.08, "scale_rewards": "batch", "beta": 0.05},
    "sequences": {"num_iterations": 2, "epsilon": 0.02, "importance_sampling_level": "sequence", "loss_type": "grpo"},
    "masked": {"mask_truncated_completions": True},
}


@pytest.mark.parametrize("case", GRPO)
def test_grpo_on_our_completions(graft, trl, tmp_path, case):
    both = Comparison(graft, tmp_path, "gemma2" if case == "grpo" else "llama")  # Its logits have a soft cap.
    settings = {"num_generations": 3, "max_completion_length": 16} | GRPO[case]
    rows = make_prompts(24)
    sequences = both.run_graft(rows, "grpo", reward=write_reward(tmp_path), **settings)
    prompt_ids = {row["prompt"]: each["prompt"] for row, each in zip(rows, sequences, strict=True)}
    calls = iter(reward_calls(tmp_path))

    def replay(prompts, trainer):
        call = next(calls)
        assert call["prompts"] == prompts
        return {"prompt_ids": [prompt_ids[each] for each in prompts], "completion_ids": call["ids"], "logprobs": None}

    arguments = {"rollout_func": replay, "reward_funcs": runpy.run_path(str(tmp_path / "reward.py"))["vowels"]}
    settings |= {"shuffle_dataset": False, "per_device_train_batch_size": BATCH * 3}
    trainer = both.trainer(trl.GRPOTrainer, trl.GRPOConfig, rows, None, arguments, **settings)
    metrics = [] if "num_iterations" in settings else ["reward", "reward_std", "completions/clipped_ratio"]
    log = both.check(trainer, *metrics, *(["kl", "clip_ratio/region_mean"] if case == "clipped" else []))
    assert "num_iterations" not in settings or max(line["clip_ratio/region_mean"] for line in log) > 0.02
    assert len({ids[-1] for call in reward_calls(tmp_path) for ids in call["ids"]} & set(STOPS)) > 1
