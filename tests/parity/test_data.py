"""`graft data` against rows built with transformers, and against Parquet as pyarrow writes and reads it."""

import datetime
import decimal
import functools
import json
import random
import shutil
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import SMOLLM
from transformers import AutoTokenizer, PreTrainedTokenizerFast

GPT2 = "openai-community/gpt2"
PAIRS = [
    "gsm8k/train.jsonl",
    "gsm8k/test.jsonl",
    "llms-from-scratch/instruction-data.json",
    "gpteacher/roleplay-simple-deduped-roleplay-instruct.json",
]
SHAREGPT = "sharegpt-fastchat/dummy_conversation.json"
TOOL_CHAT = "openai-tool-chat/stock_toolcall_training.jsonl"
TOOL_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Refused(Exception):
    pass


@pytest.fixture(scope="module")
def graft_data(build):
    def run(model, data, *flags):
        command = [build / "bin" / "graft", "data", "--model", model, "--data", data, "--json", *flags]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        if done.returncode == 2:
            raise Refused(done.stderr)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


@pytest.fixture(scope="module")
def instruct(download):
    return download(SMOLLM, weights=False)


@pytest.fixture(scope="module")
def gpt2(download):
    return download(GPT2, weights=False)


@pytest.fixture(scope="module")
def tool_model(instruct, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    for file in instruct.glob("*.json"):
        shutil.copy(file, folder)
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    return folder


def read_rows(path):
    text = path.read_text(encoding="utf-8")
    return json.loads(text) if path.suffix == ".json" else [json.loads(line) for line in text.split("\n") if line]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def messages_of(row):
    if "conversations" in row:
        roles = {"human": "user", "gpt": "assistant"}
        return [{"role": roles[turn["from"]], "content": turn["value"]} for turn in row["conversations"]]
    if "messages" in row:
        for message in row["messages"]:
            for call in message.get("tool_calls", []):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return row["messages"]
    prompt = row.get("question") or "\n\n".join(part for part in (row["instruction"], row["input"]) if part.strip())
    answer = next(row[key] for key in ("answer", "output", "response") if key in row)
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def text_and_answers(tokenizer, row):
    """An answer runs from the end of the prompt for it to the last end token of the chat that ends with it."""
    if "text" in row:
        text = row["text"] + tokenizer.eos_token
        return text, [(0, len(text))]
    messages = messages_of(row)
    if tokenizer.chat_template is None:
        prompt, answer = (message["content"] for message in messages)
        text = prompt + "\n" * (not prompt[-1].isspace() and not answer[0].isspace()) + answer + tokenizer.eos_token
        return text, [(len(prompt), len(text))]

    def render(count, prompt=False):
        options = {"tools": row.get("tools"), "add_generation_prompt": prompt, "tokenize": False}
        return tokenizer.apply_chat_template(messages[:count], **options)

    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    return render(len(messages)), [(len(render(at, prompt=True)), len(render(at + 1).rstrip())) for at in turns]


@functools.cache
def load_tokenizer(model):
    """Loads tokenizer.json as it is. AutoTokenizer would drop SmolLM2's digit splitting (docs/models.md)."""
    return PreTrainedTokenizerFast.from_pretrained(model, eos_token=AutoTokenizer.from_pretrained(model).eos_token)


def expected_rows(model, rows, max_length=1024, train_on_all=False):
    tokenizer = load_tokenizer(model)
    texts, all_answers = zip(*(text_and_answers(tokenizer, row) for row in rows), strict=True)
    encoded = tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True)
    expected = []
    for ids, offsets, answers in zip(encoded["input_ids"], encoded["offset_mapping"], all_answers, strict=True):
        labels = [
            token if train_on_all or any(start < end and stop > begin for begin, end in answers) else -100
            for token, (start, stop) in zip(ids, offsets, strict=True)
        ]
        labels = [-100, *labels[1:max_length]]
        if set(labels) != {-100}:
            expected.append({"input_ids": ids[:max_length], "labels": labels})
    return expected


def assert_same(actual, expected):
    """Compares row by row, since pytest takes minutes to explain a difference between two long lists."""
    assert len(actual) == len(expected) > 0
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours == theirs, f"example {index}"


@pytest.mark.parametrize(
    ("model", "name"), [*((model, name) for model in (SMOLLM, GPT2) for name in PAIRS), (SMOLLM, SHAREGPT)]
)
def test_public_data_sets(graft_data, download, shared_data, model, name):
    folder = download(model, weights=False)
    actual = graft_data(folder, shared_data / name, "--max-length", "1024")
    assert_same(actual, expected_rows(folder, read_rows(shared_data / name)))


def test_tool_calls(graft_data, tool_model, shared_data):
    data = shared_data / TOOL_CHAT
    assert_same(graft_data(tool_model, data), expected_rows(tool_model, read_rows(data)))


def test_what_a_model_cannot_express_is_refused(graft_data, instruct, gpt2, shared_data):
    with pytest.raises(Refused, match=r"jsonl:1: .*leaves out a tool call"):
        graft_data(instruct, shared_data / TOOL_CHAT)
    with pytest.raises(Refused, match="preference data"):
        graft_data(instruct, shared_data / "llms-from-scratch/instruction-data-with-preference.json")
    for name in (SHAREGPT, TOOL_CHAT):
        with pytest.raises(Refused, match="no chat template"):
            graft_data(gpt2, shared_data / name)


def test_plain_text(graft_data, instruct, gpt2, shared_data, tmp_path):
    play = shared_data / "tinyshakespeare" / "input.txt"
    rows = [{"text": speech} for speech in play.read_text().split("\n\n")[:1000]]
    for model in (instruct, gpt2):
        assert_same(graft_data(model, write_rows(tmp_path / "play.jsonl", rows)), expected_rows(model, rows))
    opening = play.read_text()[:1500]
    (tmp_path / "opening.txt").write_text(opening, newline="\r\n")
    assert_same(graft_data(gpt2, tmp_path / "opening.txt"), expected_rows(gpt2, [{"text": opening}]))


@pytest.mark.parametrize("train_on", ["answers", "all"])
def test_long_rows_are_cut_on_the_right(graft_data, instruct, shared_data, train_on):
    data = shared_data / PAIRS[2]
    actual = graft_data(instruct, data, "--max-length", "56", "--train-on", train_on)
    assert_same(actual, expected_rows(instruct, read_rows(data), 56, train_on == "all"))


@pytest.mark.parametrize("name", [PAIRS[1], PAIRS[2], SHAREGPT, TOOL_CHAT])
def test_parquet_gives_what_json_gives(graft_data, tool_model, shared_data, tmp_path, name):
    rows = read_rows(shared_data / name)
    table = pa.Table.from_pylist(rows)
    unused = {"created_at": datetime.datetime(2020, 1, 2), "score": decimal.Decimal("1.5"), "hash": {"bytes": b"\xff"}}
    for column, value in unused.items():
        table = table.add_column(0, column, pa.array([value] * len(rows)))
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=1200, compression="zstd")
    assert_same(graft_data(tool_model, tmp_path / "rows.parquet"), graft_data(tool_model, shared_data / name))


def test_parquet_arguments_gain_no_keys_from_other_rows(graft_data, tool_model, tmp_path):
    def row(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": [call]}]}

    rows = [row({"x": 1}), row({"y": [0.1, 2.5], "z": {"on": True}})]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    expected = graft_data(tool_model, write_rows(tmp_path / "rows.jsonl", rows))
    assert_same(graft_data(tool_model, tmp_path / "rows.parquet"), expected)


def test_parquet_types(graft_data, gpt2, tmp_path):
    text_types = [pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int8(), pa.string())]
    cases = [("text", ["é one", "two"], kind) for kind in text_types] + [
        ("text", [0.1, 2.5], pa.float32()),
        ("input_ids", [[1, 2], [3, 40000]], pa.list_(pa.uint16(), 2)),
        ("input_ids", [[1, 2], [3, 4, 5]], pa.large_list(pa.int64())),
    ]
    for index, (column, values, kind) in enumerate(cases):
        pq.write_table(pa.table({column: pa.array(values, kind)}), tmp_path / f"{index}.parquet")
    rows = [{column: value} for column, values, _ in cases for value in values]
    expected = graft_data(gpt2, write_rows(tmp_path / "rows.jsonl", rows))
    assert_same(graft_data(gpt2, tmp_path / "*.parquet"), expected)


def test_other_writers_parquet_is_read_as_pyarrow_reads_it(graft_data, gpt2, shared_data):
    tokenizer = load_tokenizer(gpt2)
    read = 0
    for file in sorted((shared_data / "parquet-testing").glob("*.parquet")):
        table = pq.read_table(file)
        textual = [field.name for field in table.schema if field.type in (pa.string(), pa.binary())]
        for name in {*textual[:1], table.column_names[-1]}:
            if pa.types.is_temporal(table[name].type) or pa.types.is_decimal(table[name].type):
                continue  # test_data_files.py covers these types.
            values = table[name].to_pylist()
            usable = [isinstance(value, str | bytes | int | float) for value in values]
            if not all(usable):
                with pytest.raises(Refused, match=rf'\(row {usable.index(False) + 1}\): "{name}" is'):
                    graft_data(gpt2, file, "--columns", f"text={name}", "--ignore-columns", "all")
                continue
            rows = graft_data(gpt2, file, "--columns", f"text={name}", "--ignore-columns", "all")
            texts = tokenizer.batch_decode([row["input_ids"][:-1] for row in rows])
            if isinstance(values[0], str | bytes):
                values = [value.decode() if isinstance(value, bytes) else value for value in values]
                assert texts == [value for value in values if value.strip(" \t\r\n")], (file.name, name)
            else:
                assert [json.loads(text) for text in texts] == pytest.approx(values), (file.name, name)
            read += 1
    assert read >= 10
    with pytest.raises(Refused, match=r'\(row 1\): no known shape in a row with "id", "bool_col"'):
        graft_data(gpt2, shared_data / "parquet-testing" / "alltypes_plain.parquet")


def test_damaged_parquet_is_refused_or_read(graft_data, gpt2, tmp_path):
    file = tmp_path / "rows.parquet"
    table = pa.table({"question": ["one", "two"] * 20, "answer": pa.array(["a", "b"] * 20).dictionary_encode()})
    pq.write_table(table, file, compression="none")
    whole = file.read_bytes()
    generator = random.Random(0)
    refusals = []
    for _ in range(8):
        damaged = bytearray(whole)
        damaged[generator.randrange(len(whole) // 4)] ^= 0xFF
        file.write_bytes(damaged)
        try:
            graft_data(gpt2, file)
        except Refused as error:
            refusals.append(str(error))
    assert refusals and all("rows.parquet" in message for message in refusals)
