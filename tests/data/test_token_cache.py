"""Data that needn't fit in memory, and the tokens that runs keep for one another."""

import fcntl
import gzip
import json
import os
import resource
import signal
import subprocess

import pyarrow.ipc
import pyarrow.parquet
import pytest
from harness import make_rows, result_of, write_rows


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAFT_TOKEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Enough to be cached, and to outgrow the memory that a temporary file starts in."""
    return write_rows(tmp_path_factory.mktemp("rows") / "rows.jsonl", make_rows(1000) * 16)


def identities(cache):
    """A file that is written again gets another."""
    return {path.name: path.stat().st_ino for path in cache.iterdir()}


def test_every_command_reuses_the_tokens_and_nothing_else_changes(graft, tiny, rows, cache, tmp_path, monkeypatch):
    data = {"model": tiny("llama"), "data": rows}
    options = data | {"eval_split": 0.02, "schedule": "constant", "warmup_steps": 0, "threads": 1}
    graft("train", output=tmp_path / "cached", max_steps=2, eval_every=2, **options)
    written = identities(cache)
    assert len(written) == 1

    monkeypatch.chdir(rows.parent)
    graft("train", output=tmp_path / "cached", max_steps=4, eval_every=2, resume=True, **options | {"data": rows.name})
    shown = graft("data", json=True, **data).stdout
    assert list(map(json.loads, shown.splitlines())) == make_rows(1000) * 16
    assert identities(cache) == written

    monkeypatch.setenv("GRAFT_TOKEN_CACHE", "off")
    graft("train", output=tmp_path / "plain", max_steps=4, eval_every=2, **options)
    assert result_of(tmp_path / "plain") == result_of(tmp_path / "cached")
    assert identities(cache) == written and os.listdir() == [rows.name]


def test_a_run_waits_for_the_one_that_is_tokenising(graft, tiny, rows, cache):
    command = graft.command("data", model=tiny("llama"), data=rows, limit=0)
    expected = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    (tokens,) = cache.iterdir()
    written = identities(cache)
    aside = tokens.rename(cache.parent / "aside")
    with tokens.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        assert "waiting for another process" in process.stderr.readline()
        aside.rename(tokens)
    assert process.communicate()[0] == expected
    assert identities(cache) == written


def test_ranks_share_one_file(graft, tiny, rows, cache, tmp_path):
    graft("train", model=tiny("llama"), data=rows, output=tmp_path / "run", max_steps=1, nproc=2)
    assert [path.suffix for path in cache.iterdir()] == [".tokens"]


def test_a_template_that_writes_the_date_is_not_served_another_days_tokens(
    graft, download, cache, tmp_path, monkeypatch
):
    template = tmp_path / "dated.jinja"
    template.write_text("{{ strftime_now('%d %b') }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}")
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "completion": "A", "unused": " " * 2**20}])
    model = download("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    shown = set()
    for zone in ("EAST-13", "WEST+12"):  # Never on the same date.
        monkeypatch.setenv("TZ", zone)
        shown.add(graft("data", model=model, data=data, chat_template=template).stdout)
    assert len(shown) == len(identities(cache)) == 2


@pytest.mark.parametrize("variable", ["GRAFT_TOKEN_CACHE", "TMPDIR"])
def test_a_full_disk_is_one_message_and_leaves_nothing(graft, tiny, rows, cache, variable):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    cache.mkdir()
    variables = os.environ | {"GRAFT_TOKEN_CACHE": "off"} | {variable: str(cache)}
    command = graft.command("data", model=tiny("llama"), data=rows)
    result = subprocess.run(command, capture_output=True, text=True, env=variables, preexec_fn=limit_files)
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1 and f"{cache}: can't be written" in message and f"set {variable}" in message
    assert not identities(cache)


def write_texts(path, texts):
    """Each text is a row's input_ids. A column that isn't read makes the file large at little cost."""
    unused = "-" * 1500
    if path.suffix in (".parquet", ".arrow"):  # Here such a column would never be touched.
        table = pyarrow.table({"input_ids": [text + " " * len(unused) for text in texts]})
        if path.suffix == ".parquet":
            pyarrow.parquet.write_table(table, path, compression="none", use_dictionary=False)
        else:
            with pyarrow.ipc.new_file(path, table.schema) as file:
                file.write_table(table, max_chunksize=1000)
    elif path.suffix == ".csv":
        text = "input_ids,café\n" + "".join(f'"{text}",{unused}\n' for text in texts)
        path.write_text(text, encoding=path.stem)
    else:
        text = ",\n".join(f'{{"input_ids": {text}, "unused": "{unused}"}}' for text in texts)
        path.write_bytes(gzip.compress(f"[{text}]".encode(), 0) if path.suffix == ".gz" else text.encode())


@pytest.mark.parametrize("name", ["d.jsonl", "d.json.gz", "utf-8.csv", "utf-16.csv", "d.parquet", "d.arrow"])
@pytest.mark.unsanitized
def test_memory_does_not_grow_with_the_data(graft, tiny, cache, tmp_path, name):
    """The larger file has 30 MiB more text, and 16 MiB more tokens and labels."""

    def peak(count):
        write_texts(tmp_path / name, [json.dumps([5] * 120)] * count)
        options = {"model": tiny("llama"), "data": tmp_path / name, "output": tmp_path / str(count)}
        return graft.json("train", max_steps=1, batch_size=1, **options)["peak_memory_bytes"] / 2**20

    small, large = peak(3000), peak(20_000)
    assert large - small < 8, (small, large)
