"""graft fetch from a local hub, against huggingface_hub. test_s3.py has its s3:// side."""

import json
from pathlib import Path

import pytest
from hub_user import TOKEN, User, contents
from huggingface_hub import snapshot_download
from mock_hub import Hub

BAD_INPUT = 2
SDK_IGNORES = "*.msgpack,*.h5,*.bin,*.pt,*.pth"
NEEDED = ["config.json", "tokenizer.json", "vocab.json", "merges.txt", "chat_template.jinja", "model.safetensors"]
MODEL = {name: name.encode() for name in [*NEEDED, "original/tokenizer.model"]}
UNREAD = dict.fromkeys(["original/consolidated.00.pth", "consolidated.safetensors", "onnx/config.json"], b"unread")
ROWS = {name: name.encode() for name in ["data/train-0.parquet", "data/test-0.parquet", "data/extra.csv"]}
DATA = ROWS | {"README.md": b"card", "data-2/train.json": b"[]"}


@pytest.fixture
def hub():
    with Hub() as server:
        server.publish("acme/tiny", MODEL | UNREAD)
        server.publish("acme/tiny", ROWS, kind="datasets")
        server.publish("acme/rows", DATA, kind="datasets")
        yield server


@pytest.fixture
def user(build, tmp_path, hub):
    return User((build / "bin/graft").resolve(), tmp_path, hub)


def visible(folder):
    return {name: content for name, content in contents(folder).items() if not name.startswith(".cache/")}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["acme/tiny"], MODEL),
        (["--kind", "dataset", "hf://acme/tiny"], ROWS),
        (["hf://datasets/acme/tiny"], ROWS),
        (["hf://acme/rows"], DATA),
        (["hf://acme/rows/data"], ROWS),
        (["hf://acme/rows/data/*.csv"], {"data/extra.csv": ROWS["data/extra.csv"]}),
    ],
)
def test_what_arrives(user, words, expected):
    assert user.command("fetch", *words, "--output", "new/folder") == "new/folder"
    assert contents(user.home / "new/folder") == expected


@pytest.mark.parametrize("patterns", [["*.parquet"], ["data/"], ["*train*", "README.??"]])
def test_ignore_patterns_mean_what_they_do_in_huggingface_hub(user, hub, tmp_path, patterns):
    options = {"repo_type": "dataset", "endpoint": hub.url, "ignore_patterns": patterns}
    expected = contents(snapshot_download("acme/rows", cache_dir=tmp_path / "theirs", **options))
    report = json.loads(user.command("fetch", "hf://acme/rows", "--json", "--ignore-patterns", *patterns))
    assert contents(report["folder"]) == expected
    assert report["files"] == sorted(expected)


def test_a_model_without_weights(user, hub):
    hub.publish("acme/shape", {"config.json": b"{}"})
    assert contents(user.command("fetch", "acme/shape", "--ignore-patterns", "*.safetensors")) == {"config.json": b"{}"}


def test_an_output_is_independent_of_the_cache_and_tells_of_other_files(user, hub):
    user.command("fetch", "acme/tiny", "--output", "model")
    (user.home / "model/config.json").write_bytes(MODEL["config.json"].upper())
    (user.home / "model/old.safetensors").write_bytes(b"old")
    hub.seen.clear()
    user.command("fetch", "acme/tiny", "--output", "model")
    assert contents(user.home / "model") == MODEL | {"old.safetensors": b"old"}
    assert "also holds old.safetensors," in user.log
    assert not hub.downloads()


def test_as_kubeflow_s_initializer(user, hub):
    """In a pod, the files take their space once, on the volume, and a second start downloads nothing."""
    hub.token = TOKEN
    pod = {"STORAGE_URI": "hf://acme/tiny", "ACCESS_TOKEN": TOKEN + "\n", "IGNORE_PATTERNS": SDK_IGNORES}
    pod["KUBERNETES_SERVICE_HOST"] = "127.0.0.1"
    for _ in range(2):
        user.command("fetch", "--output", "model", **pod)
        assert visible(user.home / "model") == MODEL
        assert len(hub.downloads()) == len(MODEL)
    assert (user.home / "model/model.safetensors").lstat().st_nlink == 2
    assert [path.name for path in user.home.iterdir()] == ["model"]
    assert not any(TOKEN.encode() in content for content in contents(user.home).values())


def test_an_initializer_s_variables_count_only_for_its_address(user, hub):
    variables = {"STORAGE_URI": "hf://acme/rows", "ACCESS_TOKEN": TOKEN, "IGNORE_PATTERNS": "*"}
    assert contents(user.command("fetch", "acme/tiny", **variables)) == MODEL
    assert not any("Authorization" in seen.headers for seen in hub.seen)


@pytest.mark.parametrize(
    ("words", "env", "expected"),
    [
        ([], {}, "set STORAGE_URI"),
        ([], {"STORAGE_URI": "hf://acme/tiny"}, "--output is required"),
        (["--output", "x"], {"STORAGE_URI": "hf://acme/tiny", "ACCESS_KEY_ID": "id"}, "set both or neither"),
        ([f"cache://{TOKEN}/table"], {}, "cache:// addresses are not supported"),
        (["hf://acme/absent"], {}, "no such model either"),
        (["hf://acme/rows/absent"], {}, "has nothing at absent"),
        (["hf://acme/rows/data", "--kind", "model"], {}, "is not of the form"),
        (["acme/tiny", "--ignore-patterns", "*"], {}, "leave none of"),
        (["acme/tiny", "--output", "/dev/null/x"], {}, "can't be written"),
    ],
)
def test_refusals(user, hub, words, env, expected):
    assert expected in user.command("fetch", *words, status=BAD_INPUT, **env)
    assert not hub.downloads()


def test_an_expired_login_blocks_only_what_needs_one(user, hub):
    hub.bad_tokens[TOKEN] = "Invalid credentials in Authorization header"
    for name in ("acme/tiny", "acme/rows"):
        assert Path(user.command("fetch", name, HF_TOKEN=TOKEN)).is_dir()
    assert "your token is invalid or has expired" in user.command("fetch", "acme/own", status=BAD_INPUT, HF_TOKEN=TOKEN)
