"""The shapes of preference data and of prompts, as `graft data` shows them."""

import csv
import json
import random
import re

import pytest
from harness import make_model, write_rows
from objective_harness import add_tokenizer, make_chat_model, sequences_of


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def shown(graft, model, tmp_path):
    """Returns the text of each sequence, with its trained tokens in «»; or with a `status`, the error."""

    def show(rows, objective="dpo", status=0, **options):
        data = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        result = graft("data", status, **{"model": model, "data": data, "objective": objective} | options)
        body = re.split(r"\n[\d,]+ rows?, ", result.stdout)[0]
        return result.stderr if status else re.split(r"\n?--- .*\n", body)[1:]

    return show


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def sides(prompt, *answers):
    return [f"{prompt}<|im_start|>a\n«{answer}<|im_end|>»\n" for answer in answers]


QUESTION = "<|im_start|>u\nSky?<|im_end|>\n"
CHATS = {"chosen": [user("Sky?"), assistant("Blue")], "rejected": [user("Sky?"), assistant("Red")]}
TURNS = {"chosen": [assistant("Blue")], "rejected": [assistant("Red")]}
TEXTS = {"chosen": "Blue", "rejected": "Red"}
SHAPES = {
    "strings": {"prompt": "Sky?"} | TEXTS,
    "messages": {"prompt": [user("Sky?")]} | TURNS,
    "implicit": CHATS,
    "HH-RLHF": {side: f"\n\nHuman: Sky?\n\nAssistant: {text}" for side, text in TEXTS.items()},
    "UltraFeedback": {"prompt": "Sky?", "prompt_id": "a1", "messages": CHATS["chosen"], "score_chosen": 8.0} | CHATS,
    "Alpaca": {"instruction": "Sky?", "input": "", "output": "It is blue, mostly"} | TEXTS,
    "Orca": {"system": "", "question": "Sky?"} | TEXTS,
    "ShareGPT": {"conversations": [{"from": "human", "value": "Sky?"}]}
    | {side: {"from": "gpt", "value": text} for side, text in TEXTS.items()},
    "OpenAI": {"input": {"messages": [user("Sky?")], "tools": [], "parallel_tool_calls": True}}
    | {"preferred_output": TURNS["chosen"], "non_preferred_output": TURNS["rejected"]},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_a_pair_is_read_with_no_flag(shown, tmp_path, shape):
    row, expected = SHAPES[shape], sides(QUESTION, "Blue", "Red")
    assert shown([row]) == shown([row], "simpo") == shown([row], "kto") == expected
    assert shown([row], "orpo")[1:] == expected
    with (tmp_path / "rows.csv").open("w", newline="") as file:  # A table holds the lists as JSON.
        csv.writer(file).writerows(
            [row, [each if isinstance(each, str) else json.dumps(each) for each in row.values()]]
        )
    assert shown(tmp_path / "rows.csv") == expected


def test_a_pairs_answers_are_the_tokens_that_sft_trains(graft, smollm, shared_data, tmp_path):
    data = shared_data / "llms-from-scratch" / "instruction-data-with-preference.json"
    rows = [row for row in json.loads(data.read_text()) if row["chosen"] != row["rejected"]]
    pairs = sequences_of(graft, model=smollm, data=data, objective="dpo")
    for index, side in enumerate(["chosen", "rejected"]):
        answers = [{"instruction": row["instruction"], "input": row["input"], "output": row[side]} for row in rows]
        expected = sequences_of(graft, model=smollm, data=write_rows(tmp_path / "sft.jsonl", answers))
        assert [each | {"side": side} for each in expected] == pairs[index::2]
    assert all(each["answer"].count(2) == 1 and each["answer"][-1] == 2 for each in pairs)  # One <|im_end|> ends each.


def test_only_the_turns_after_the_shared_ones_are_compared(shown):
    start = [user("Hi"), assistant("Hello"), user("Sky?")]
    prompt = "<|im_start|>u\nHi<|im_end|>\n<|im_start|>a\nHello<|im_end|>\n" + QUESTION
    expected = sides(prompt, "Blue", "Red")
    assert (
        shown([{side: start + turns for side, turns in TURNS.items()}])
        == shown([{"prompt": start} | TURNS])
        == expected
    )
    assert shown([{"messages": start + TURNS["rejected"], "label": False}], "kto") == expected[1:]


def test_tools_and_named_columns_reach_both_answers(shown):
    tools = [{"type": "function", "function": {"name": "f"}}]
    row = {"q": "Sky?", "good": "Blue", "bad": "Red", "tools": tools}
    assert shown([row], columns="prompt=q,chosen=good,rejected=bad") == sides(
        json.dumps(tools) + QUESTION, "Blue", "Red"
    )
    assert shown([{"a": "Sky"} | TEXTS], prompt_template="{{ a }}?") == sides(QUESTION, "Blue", "Red")


def test_unpaired_rows(graft, model, tmp_path):
    rows = [
        {"prompt": "Sky?", "completion": "Blue", "label": True},
        {"prompt": [user("Sky?")], "completion": TURNS["rejected"], "label": 0},
    ]
    rows.append({"instruction": "Sky?", "output": "Red", "kto_tag": "false"})
    sequences = sequences_of(graft, model=model, data=write_rows(tmp_path / "rows.jsonl", rows), objective="kto")
    assert [each["side"] for each in sequences] == ["chosen", "rejected", "rejected"] and sequences[1] == sequences[2]


def test_prompts_are_those_that_serving_gives(shown):
    rows = [{"prompt": "Sky?", "anything": [1, 2]}, {"prompt": [user("Sky?")]}, {"messages": [user("Sky?")]}]
    asked = [QUESTION + "<|im_start|>a\n"]
    answered = [{"question": "Sky?", "answer": "Blue"}, {"messages": CHATS["chosen"]}]
    assert shown(rows + answered, "grpo") == asked * 5
    assert shown(rows + answered, "distill") == asked * 3 + sides(QUESTION, "Blue", "Blue")


def test_each_answer_is_cut_alone_and_emptied_pairs_are_counted(graft, tmp_path):
    model = add_tokenizer(make_model(tmp_path / "model", "llama"), template=None)
    rows = [
        {"prompt": "Sky?", "chosen": "b", "rejected": "r" * 40},
        {"prompt": "p" * 20, "chosen": "b", "rejected": "r"},
        {"prompt": "Sky?", "chosen": "s" * 20 + "b", "rejected": "s" * 20 + "r"},
        {"prompt": "Sky?", "chosen": "same", "rejected": "same"},
    ]
    options = {"model": model, "data": write_rows(tmp_path / "rows.jsonl", rows), "objective": "dpo", "max_length": 16}
    assert [len(each["answer"]) for each in sequences_of(graft, **options)] == [2, 12]
    assert re.search("1 cut at 16 tokens; 2 dropped.*; 1 skipped", graft("data", **options).stdout)
    assert graft.json("train", output=tmp_path / "run", **options)["loss"] == pytest.approx(0.6931, abs=1e-3)


def test_an_implicit_split_keeps_the_text_and_its_words(shown):
    assert shown([{"chosen": "The sky is blue", "rejected": "The sky is black"}]) == [
        "The sky is« blue<|im_end|>»",
        "The sky is« black<|im_end|>»",
    ]
    assert shown([{"chosen": "It is so", "rejected": "It is so big"}]) == [
        "It is« so<|im_end|>»",
        "It is« so big<|im_end|>»",
    ]
    rng = random.Random(0)
    texts = [
        ["Q: " + "".join(rng.choices("ab ĀĂ.", k=rng.randint(0, 3))) + "x" + end for end in ("", "y")]
        for _ in range(100)
    ]
    texts += [["Q: a" + "".join(rng.choices("ab ĀĂ.", k=rng.randint(0, 4))) + end for end in "xy"] for _ in range(100)]
    got = shown([{"chosen": chosen, "rejected": rejected} for chosen, rejected in texts])
    assert [re.sub("«|<.im_end.>»", "", each) for each in got] == [text for pair in texts for text in pair]
    assert not [each for each in got if re.search("[abxy]«[abxy]", each)]


@pytest.mark.parametrize(
    ("row", "objective", "message"),
    [
        ({"chosen": "Paris ", "rejected": "London"}, "dpo", "don't start with the same prompt"),
        ({"prompt": "Sky?", "chosen": "Blue"}, "dpo", "its rejected answer is missing"),
        ({"prompt": "Sky?", "chosen": "Blue", "rejected": " "}, "dpo", "an answer is empty"),
        ({"prompt": "Sky?", "notes": "Answer as on Mars"} | TEXTS, "dpo", 'leave out the column "notes"'),
        ({"prompt": "Sea?"} | CHATS, "dpo", 'don\'t hold the text of "prompt"'),
        (CHATS | {"rejected": [user("Sea?"), assistant("Red")]}, "dpo", "don't answer one prompt"),
        (TURNS, "dpo", "no prompt"),
        ({"prompt": "Sky?", "completion": "Blue", "label": True}, "dpo", "--objective kto"),
        ({"prompt": "Sky?", "completion": "Blue", "label": "maybe"}, "kto", "must be true or false"),
        ({"prompt": "Sky?", "completion": "Blue"}, "kto", 'no "label"'),
        ({"prompt": "Sky?", "image": "sky.png"}, "grpo", "can hold only text"),
        ({"prompt": "Sky?"} | TEXTS, "sft", "--objective dpo"),
    ],
)
def test_a_row_that_would_be_misread_is_refused(shown, row, objective, message):
    error = shown([row], objective, status=2)
    assert "rows.jsonl:1" in error and message in error
