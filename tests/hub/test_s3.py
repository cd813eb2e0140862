"""s3:// against SeaweedFS. pyarrow uploads; every process has a loopback endpoint and no instance metadata."""

import json
import random
from pathlib import Path

import pytest
from hub_user import TOKEN, User, contents
from mock_hub import tls_context
from s3_server import BUCKET, KEYS, PUBLIC, STRANGER, Relay, Store

FAILED, BAD_INPUT, UNREACHABLE = 1, 2, 3
PART = 8 << 20
LARGE = random.Random(0).randbytes(2 * PART + 12345)
MODEL = {
    "config.json": b"{}",
    "tokenizer.json": b"{ }",
    "additional_chat_templates/tool use+ü%20.jinja": b"",
    "model.safetensors.index.json": b'{"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}',
    "model-1.safetensors": b"one",
    "model-2.safetensors": b"two",
}
UNREAD = {"checkpoint-5/model.safetensors": b"old", "original/consolidated.pth": b"copy"}
DATA = {name: name.encode() for name in ["a.jsonl", "more/b.parquet", "test/test-0.jsonl", "c[1].jsonl", "notes.txt"]}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with Store(tmp_path_factory.mktemp("s3")) as server:
            server.put("models/tiny", MODEL | UNREAD)
            server.put("models/tiny-2", {"config.json": b"another"})
            server.put("dev/set", DATA)
            server.put("large", {"rows.parquet": LARGE})
            yield server


@pytest.fixture
def relay(store):
    with Relay(store) as server:
        yield server


@pytest.fixture
def probe(build, tmp_path, relay):
    user = User((build / "tests/bin/hub_probe").resolve(), tmp_path, relay)
    user.env |= KEYS
    return user


@pytest.fixture
def user(build, tmp_path, relay):
    return User((build / "bin/graft").resolve(), tmp_path, relay)


def data(probe, uri, **env):
    return [Path(path).read_bytes() for path in probe.run(uri, "data", **env)]


def test_a_model_is_its_needed_files_and_is_fetched_once(probe, relay):
    uri = f"s3://{BUCKET}/models/tiny"
    assert not any(name.endswith(".safetensors") for name in probe.model(uri, "tokenizer"))
    folder, name = probe.run(uri + "/")
    assert (contents(folder), name) == (MODEL, uri)
    assert probe.run(uri) == [folder, uri]
    fetched = [seen.path for seen in relay.downloads()]
    assert len(fetched) == len(set(fetched)) == sum(map(bool, MODEL.values()))


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("", ["a.jsonl", "c[1].jsonl", "more/b.parquet"]),  # The "dev" above the folder says nothing of its files.
        ("/test/", ["test/test-0.jsonl"]),
        ("/notes.txt", ["notes.txt"]),
        ("/c[1].jsonl", ["c[1].jsonl"]),
        ("/*.jsonl", ["a.jsonl", "c[1].jsonl"]),
        ("/**/*.parquet", ["more/b.parquet"]),
    ],
)
def test_data_is_an_object_a_folder_or_a_glob(probe, path, expected):
    assert data(probe, f"s3://{BUCKET}/dev/set{path}") == [DATA[name] for name in expected]


def test_changed_and_deleted_objects_are_noticed_and_old_snapshots_stay(store, probe):
    uri = store.put("changing", {"a.jsonl": b"one", "b.jsonl": b"two"})
    before = probe.run(uri, "data")
    store.put("changing", {"a.jsonl": b"new"})
    store.files.delete_file(f"{BUCKET}/changing/b.jsonl")
    (after,) = probe.run(uri, "data")
    assert contents(Path(after).parent) == {"a.jsonl": b"new"}
    assert [Path(path).read_bytes() for path in before] == [b"one", b"two"]


def is_part(request, number):
    return (request.headers["Range"] or "").startswith(f"bytes={number * PART}-")


def test_passing_faults_are_retried(probe, relay):
    faults = [503, "cut"]
    relay.spoil = lambda request: faults.pop() if is_part(request, 1) and faults else None
    assert data(probe, f"s3://{BUCKET}/large") == [LARGE]
    assert not faults


def test_a_failed_download_is_continued(probe, relay):
    relay.spoil = lambda request: 409 if is_part(request, 2) else None
    assert "409" in probe.error(UNREACHABLE, f"s3://{BUCKET}/large", "data")
    relay.spoil = lambda request: None
    relay.seen.clear()
    assert data(probe, f"s3://{BUCKET}/large") == [LARGE]
    assert len(relay.downloads()) == 1


def test_an_object_that_changes_on_the_way_is_not_kept(store, probe, relay):
    uri = store.put("rewritten", {"rows.parquet": LARGE})

    def rewrite(request):
        if is_part(request, 2):
            store.put("rewritten", {"rows.parquet": LARGE[::-1]})

    relay.spoil = rewrite
    assert "changed while it was being fetched" in probe.error(FAILED, uri, "data")
    assert not list(probe.home.rglob("blobs/*"))


def test_processes_that_share_a_cache_download_once(probe, relay):
    processes = [probe.start(f"s3://{BUCKET}/large", "data") for _ in range(3)]
    assert all(Path(probe.finish(process)[0]).read_bytes() == LARGE for process in processes)
    assert len(relay.downloads()) == 3  # Its parts.


def test_credentials_from_a_profile_or_none(store, probe):
    probe.env = {name: value for name, value in probe.env.items() if name not in KEYS}
    assert data(probe, f"s3://{PUBLIC}/ready") == [b"yes"]
    assert "AWS_ACCESS_KEY_ID" in probe.error(BAD_INPUT, f"s3://{BUCKET}/ready", "data")
    (probe.home / ".aws").mkdir()
    lines = [f"{name.lower()} = {value}" for name, value in KEYS.items()]
    (probe.home / ".aws/credentials").write_text("\n".join(["[work]", *lines, ""]))
    assert data(probe, f"s3://{BUCKET}/ready", AWS_PROFILE="work") == [b"yes"]


@pytest.mark.parametrize(
    ("uri", "env", "expected"),
    [
        (f"s3://{BUCKET}/models/tin", {}, "no such bucket, object or folder"),
        ("s3://absent/model", {}, "no such bucket, object or folder"),
        (f"s3://{BUCKET}/models/tiny/config.json", {}, "is not a folder"),
        (f"s3://{BUCKET}/dev/set", {}, "has no config.json"),
        (f"s3://{BUCKET}/models/../tiny", {}, ". or .. part"),
        ("s3://", {}, "s3://bucket/key"),
        (f"s3://owner:{TOKEN}@{BUCKET}/models/tiny", {}, "s3://bucket/key"),
        (f"s3://{BUCKET}/models/tiny", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "SIGNATURE_DOES_NOT_MATCH"),
        (f"s3://{BUCKET}/models/tiny", STRANGER, "ACCESS_DENIED"),
    ],
)
def test_refusals(probe, uri, env, expected):
    assert expected in probe.error(BAD_INPUT, uri, **env)


def test_tls_is_verified(store, probe, authority):
    with Relay(store, tls_context(authority)) as relay:
        probe.env["AWS_ENDPOINT_URL"] = relay.url
        assert "certificate" in probe.error(UNREACHABLE, f"s3://{BUCKET}/ready", "data")
        assert not relay.seen
        assert data(probe, f"s3://{BUCKET}/ready", AWS_CA_BUNDLE=authority / "trusted/ca.pem") == [b"yes"]


def sdk_variables(keys):
    return {name.removeprefix("AWS_"): value for name, value in keys.items()}


def test_as_kubeflow_s_initializer(store, user, relay):
    with Relay(store) as endpoint:
        variables = sdk_variables(KEYS) | {"ENDPOINT": endpoint.url, "REGION": "eu-north-1"}
        variables |= {"STORAGE_URI": f"s3://{BUCKET}/models/tiny", "IGNORE_PATTERNS": "*.pth, models/tiny/checkpoint-*"}
        user.command("fetch", "--output", "model", **variables)
        assert contents(user.home / "model") == MODEL
        assert all("/eu-north-1/s3/" in seen.headers["authorization"] for seen in endpoint.seen)
        user.command("fetch", "--output", "dataset", **variables | {"STORAGE_URI": f"s3://{BUCKET}/dev/set/a.jsonl"})
        assert contents(user.home / "dataset") == {"a.jsonl": DATA["a.jsonl"]}
    assert not relay.seen


def test_an_initializer_assumes_its_role(user, relay):
    role = "arn:aws:iam::123456789012:role/reader"
    variables = sdk_variables(STRANGER) | {"STORAGE_URI": f"s3://{BUCKET}/dev/set"}
    assert "refuses it" in user.command("fetch", "--output", "dataset", status=BAD_INPUT, **variables)
    user.command("fetch", "--output", "dataset", ROLE_ARN=role, **variables)
    assert contents(user.home / "dataset") == DATA
    assert {(arn, "Credential=stranger/" in signature) for arn, signature in relay.assumed} == {(role, True)}


def test_a_role_that_is_refused_stops_the_download(store, user, relay):
    with Relay(store) as sts:
        variables = sdk_variables(KEYS) | {"STORAGE_URI": f"s3://{PUBLIC}/ready", "AWS_ENDPOINT_URL_STS": sts.url}
        error = user.command("fetch", "--output", "dataset", status=BAD_INPUT, ROLE_ARN="role/other", **variables)
        assert f"can't be assumed at {sts.url} (not yours)" in error
    assert not relay.seen and not relay.assumed


def test_training_from_s3_equals_training_from_disk(store, user, tiny, rows_file):
    user.env |= KEYS
    model = store.put("llama", contents(tiny("llama")))
    rows = store.put("rows", {"train.jsonl": rows_file.read_bytes()})
    user.command("train", "--model", model, "--data", rows, "--output", "s3", "--threads", 1)
    user.command("train", "--model", tiny("llama"), "--data", rows_file, "--output", "disk", "--threads", 1)
    ours, expected = contents(user.home / "s3"), contents(user.home / "disk")
    assert ours["adapter_model.safetensors"] == expected["adapter_model.safetensors"]
    assert json.loads(ours["adapter_config.json"])["base_model_name_or_path"] == model

    adapter = store.put("adapter", {name: ours[name] for name in ["adapter_config.json", "adapter_model.safetensors"]})
    loss = user.command("eval", "--adapter", adapter, "--data", rows, "--json", "--threads", 1, "--worst", 0)
    assert loss == user.command(
        "eval", "--adapter", "disk", "--data", rows_file, "--json", "--threads", 1, "--worst", 0
    )
    assert "not a local folder" in user.command("export", adapter, "--to", "vllm", "--in-place", status=BAD_INPUT)
