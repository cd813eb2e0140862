"""What is trained is what is served: chats of several sequences, remembered options, splits, shares and new rows."""

import collections
import json
import random
import re
import sys

import peft
import pytest
import torch
import transformers
from harness import Graft, load_model, make_adapter, make_model, mean_loss, read_metrics, write_rows
from llama_cpp_harness import serve as llama_server
from llama_cpp_harness import to_gguf
from serving_harness import serve
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# Like Qwen3's, it keeps the reasoning of the last answer alone.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}"
    "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>a{{ mood }}{% endif %}"
)
WITH_MOOD = FORGETFUL.replace("{{ m.role[0] }}", "{{ m.role[0] }}{{ mood if m.role == 'assistant' }}")


def byte_model(folder, family="llama", template=FORGETFUL, **settings):
    """A token is a byte, or one of ChatML's markers."""
    core = Tokenizer(models.BPE({byte: id for id, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    core.add_special_tokens(["</s>", "<|im_start|>", "<|im_end|>"] if template else ["</s>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    settings = {"vocab_size": core.get_vocab_size(), "eos_token_id": 256, "max_position_embeddings": 4096} | settings
    return make_model(folder, family, **settings)


def sequences(graft, **options):
    return [json.loads(line) for line in graft("data", json=True, **options).stdout.splitlines()]


def texts(graft, model, **options):
    return transformers.AutoTokenizer.from_pretrained(model).batch_decode(
        [row["input_ids"] for row in sequences(graft, model=model, **options)]
    )


def reasoning_chats(rng, count, rounds, longest):
    def words():
        return "".join(rng.choices("abcdefgh", k=rng.randint(1, longest)))

    def one_round():
        answer = {"role": "assistant", "content": words()[:9], "reasoning_content": words()}
        return [{"role": "user", "content": words()[:30]}, answer]

    return [{"messages": [turn for _ in range(rng.randint(*rounds)) for turn in one_round()]} for _ in range(count)]


@pytest.mark.parametrize(
    ("family", "options", "rounds", "longest"),
    [
        ("llama", {}, (1, 4), 20),
        ("llama", {"kernels": "reference", "micro_batch_tokens": 64}, (1, 4), 20),
        ("mistral", {"nproc": 2}, (2, 4), 20),  # A sliding window reaches from a branch into the trunk.
        ("llama", {"micro_batch_tokens": 256}, (24, 24), 300),  # Too long to compute all of its branches at once.
    ],
)
def test_sequences_that_share_a_trunk_train_as_if_they_were_apart(graft, tmp_path, family, options, rounds, longest):
    model = byte_model(tmp_path / "model", family)
    chats = reasoning_chats(random.Random(0), 1 if longest > 100 else 5, rounds, longest)
    data = write_rows(tmp_path / "chats.jsonl", chats)
    apart = sequences(graft, model=model, data=data)
    assert len(apart) == sum(len(chat["messages"]) // 2 for chat in chats)

    adapter = make_adapter(tmp_path / "adapter", model)
    options |= {"batch_size": len(chats), "max_steps": 1, "precision": "fp32"}
    result = graft.json("train", model=model, init_adapter=adapter, data=data, output=tmp_path / "run", **options)
    assert result["rows"] == len(chats) and result["tokens"] < 0.8 * sum(len(row["input_ids"]) for row in apart)
    reference = peft.PeftModel.from_pretrained(load_model(model), adapter, is_trainable=True)
    loss = mean_loss(reference, apart)
    loss.backward()
    norm = torch.cat([each.grad.flatten() for each in reference.parameters() if each.requires_grad]).norm()
    [step] = read_metrics(tmp_path / "run")
    assert step["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)


def test_a_run_and_its_files_remember_the_system_prompt_and_the_arguments(graft, build, tmp_path):
    model = byte_model(tmp_path / "model", template=WITH_MOOD)
    own = {"system": "Own", "chat_template_kwargs": {"mood": "?"}}
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "Q", "completion": "A"} | more for more in ({}, own)])
    options = {"model": model, "data": data, "system": 'Be "{{ 1 }}"', "chat_template_kwargs": '{"mood": "!"}'}
    prompts = [
        f"<|im_start|>s{s}<|im_end|><|im_start|>uQ<|im_end|><|im_start|>a{m}"
        for s, m in [('Be "{{ 1 }}"', "!"), ("Own", "?")]
    ]
    assert texts(graft, **options) == [prompt + "A<|im_end|>" for prompt in prompts]

    run = tmp_path / "run"
    graft("train", output=run, max_steps=2, **options)
    graft("train", config=run / "run.yaml", output=tmp_path / "again")
    assert (run / "chat_template.jinja").read_text() == (tmp_path / "again" / "chat_template.jinja").read_text()
    tokenizer = transformers.AutoTokenizer.from_pretrained(run)
    question = [{"role": "user", "content": "Q"}]
    assert tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False) == prompts[0]
    reply = graft.json("generate", adapter=run, prompt="Q", max_tokens=6)
    assert reply == graft.json("generate", adapter=run, prompt=prompts[0], raw=True, max_tokens=6)
    with serve(build, run) as server:
        for prompt, body in zip(prompts, ({}, {"chat_template_kwargs": {"mood": "?"}}), strict=True):
            messages = [{"role": "system", "content": "Own"}] * bool(body) + question
            request = {"messages": messages, "max_tokens": 1, "return_token_ids": True} | body
            assert (
                tokenizer.decode(server.request("/v1/chat/completions", request).json()["prompt_token_ids"]) == prompt
            )
        tools = {"messages": question, "tools": [{"name": "f"}], "tool_choice": "none"}
        refused = server.request("/v1/chat/completions", tools)
        assert refused.status == 400 and "leaves out the tools" in refused.text
    assert 'no argument "mod"' in graft("data", 2, **options | {"chat_template_kwargs": '{"mod": 1}'}).stderr


def test_a_model_with_no_template_remembers_its_system_prompt(graft, tmp_path):
    model = byte_model(tmp_path / "model", template=None)
    data = write_rows(tmp_path / "a.jsonl", [{"question": "Q", "answer": "A"}])
    assert texts(graft, model, data=data, system="S") == ["S\n\nQ\nA</s>"]
    graft("train", model=model, data=data, system="S", output=tmp_path / "run", max_steps=1)
    options = {"adapter": tmp_path / "run", "max_tokens": 6}
    assert graft.json("generate", prompt="Q", **options) == graft.json("generate", prompt="S\n\nQ", raw=True, **options)


@pytest.mark.parametrize("choice", ["chatml", "another model's"])
def test_a_template_brings_the_markers_that_the_tokenizer_lacks(graft, tmp_path, choice):
    model = byte_model(tmp_path / "model", template=None)
    template = "chatml" if choice == "chatml" else byte_model(tmp_path / "other")
    data = write_rows(tmp_path / "a.jsonl", [{"question": "Q", "answer": "Yes"}])
    run = tmp_path / "run"
    graft("train", model=model, data=data, chat_template=template, output=run, max_steps=80, lr=2e-2)
    assert transformers.AutoTokenizer.from_pretrained(run).encode("<|im_start|><|im_end|>") == [257, 258]
    reply = graft.json("generate", adapter=run, prompt="Q")
    assert (reply["text"], reply["finish_reason"]) == ("Yes", "stop")
    assert by_the_model_card(run, "Q") == "Yes"


def by_the_model_card(run, prompt):
    [code] = re.findall(r"```python\n(.*?)```", (run / "README.md").read_text(), re.DOTALL)
    printed = []
    code = code.replace('folder = "."', f"folder = {str(run)!r}").replace('"Hello"', repr(prompt))
    exec(code, {"print": printed.append})
    return printed[0]


def test_eval_reads_rows_as_the_run_did(graft, tmp_path):
    model = byte_model(tmp_path / "model")
    table = tmp_path / "a.csv"
    table.write_bytes("subject,team,clerk\nŘeka,x,Jiří\n".encode("cp1250"))
    templates = {"prompt_template": "{{ subject }}?", "completion_template": "[{{ team }}]"}
    run = tmp_path / "run"
    graft(
        "train",
        model=model,
        data=table,
        encoding="cp1250",
        ignore_columns="clerk",
        output=run,
        max_steps=1,
        **templates,
    )
    plain = write_rows(tmp_path / "b.jsonl", [{"prompt": "Řeka?", "completion": "[x]"}])
    assert graft.json("eval", adapter=run, data=table, worst=0) == graft.json("eval", adapter=run, data=plain, worst=0)


def test_rows_are_whole_unless_cut_and_answers_are_scored_whole(graft, tmp_path):
    model = byte_model(tmp_path / "model")
    long = write_rows(tmp_path / "long.jsonl", [{"prompt": "q" * 3000, "completion": "A"}])
    assert graft.json("eval", model=model, data=long)["trained_tokens"] == 2
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "Q", "completion": "abcdef"}])
    graft("train", model=model, data=data, output=tmp_path / "run", max_steps=60, lr=2e-2)
    result = graft.json("eval", adapter=tmp_path / "run", data=data, generate=True, max_length=9)
    assert (result["exact_match"], result["trained_tokens"]) == (1, 3)


def test_a_split_keeps_rows_with_one_prompt_together(graft, tmp_path):
    model = byte_model(tmp_path / "model")
    rng = random.Random(0)
    rows = [{"prompt": f"k{key}", "completion": "".join(rng.choices("abcdefgh", k=8))} for key in range(10)]
    data = write_rows(tmp_path / "a.jsonl", rows * 4 + [row | {"completion": row["completion"] + "!"} for row in rows])
    options = {"method": "full", "lr": 1e-2, "max_steps": 120, "eval_every": 120}
    result = graft.json("train", model=model, data=data, eval_split=0.2, output=tmp_path / "run", **options)
    assert result["rows"] == 40
    assert result["loss"] < 0.5 and result["eval_loss"] > 2


@pytest.mark.parametrize("weights", [(1, 3), (0.9, 0.1)])
def test_sources_get_their_shares_of_every_step(graft, tmp_path, weights):
    """A row of the first source trains one token and a row of the second two, so a step's count shows its mixture."""
    model = byte_model(tmp_path / "model")
    data = [
        write_rows(tmp_path / f"{size}.jsonl", [{"input_ids": [row, *[5] * size]} for row in range(count)])
        for size, count in ((1, 54), (2, 6))
    ]
    options = {"model": model, "data": data, "data_weights": list(weights), "batch_size": 20}
    graft("train", output=tmp_path / "run", epochs=2, **options)
    steps = collections.Counter(line["trained_tokens"] for line in read_metrics(tmp_path / "run"))
    assert steps == {20 + round(20 * weights[1] / sum(weights)): 6}
    assert "--data-weights" in graft("train", 2, output=tmp_path / "bad", **options | {"data_weights": [1]}).stderr


@pytest.mark.slow
def test_a_real_base_model_learns_to_answer_and_stop_in_every_tool(build, download, shared_data, tmp_path):
    graft = Graft(build, tmp_path)
    base, run = download("HuggingFaceTB/SmolLM2-135M"), tmp_path / "run"
    data = shared_data / "llms-from-scratch" / "instruction-data.json"
    graft("train", model=base, data=data, chat_template="chatml", output=run)
    graft("export", adapter=run, to="merged", output=tmp_path / "merged")
    merged = transformers.pipeline("text-generation", tmp_path / "merged", device="cpu")
    gguf = to_gguf(graft, run, "gguf", merge=True)[0]
    questions = {"What is the capital of France?": "Paris", "What is the opposite of 'hot'?": "cold"}
    with llama_server(gguf) as server:
        for question, word in questions.items():
            ours = graft.json("generate", adapter=run, prompt=question)
            theirs = server.answer(question, max_tokens=64)
            assert ours["finish_reason"] == theirs["finish_reason"] == "stop"
            chat = merged([{"role": "user", "content": question}], max_new_tokens=64, do_sample=False)
            replies = [
                ours["text"],
                theirs["text"],
                by_the_model_card(run, question),
                chat[0]["generated_text"][-1]["content"],
            ]
            print(replies, file=sys.stderr)
            assert all(word in reply and len(reply) < 80 for reply in replies)
