"""hf:// downloads against a local hub, and the cache against huggingface_hub."""

import json
import os
import random
import shutil
import threading
from pathlib import Path

import pytest
from availability import skip_unless_ci
from hub_user import TOKEN, User, contents
from huggingface_hub import HfApi, get_cached_repo_tree, hf_hub_download, scan_cache_dir, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import WeakFileLock
from mock_hub import Hub, Proxy, blob_name, describe, tls_context

FAILED, BAD_INPUT, UNREACHABLE = 1, 2, 3
WEIGHTS = "model.safetensors"
SMALL = {
    "config.json": b'{"model_type": "llama"}',
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b"{}",
    "chat_template.jinja": b"{{ messages }}",
    "additional_chat_templates/tool use.jinja": b"",
}
MODEL = SMALL | {WEIGHTS: random.Random(0).randbytes(300_000)}
UNREAD = dict.fromkeys(["README.md", "onnx/config.json", "pytorch_model.bin", "consolidated.safetensors"], b"unread")
SHARDED = SMALL | {
    "model.safetensors.index.json": b'{"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}',
    "model-1.safetensors": b"one",
    "model-2.safetensors": b"two",
}
BLOB = blob_name(WEIGHTS, MODEL[WEIGHTS])
AT_ONCE = {"Retry-After": "0"}


@pytest.fixture
def hub():
    with Hub() as server:
        server.commit = server.publish("acme/tiny", UNREAD | MODEL)
        yield server


@pytest.fixture
def user(build, tmp_path, hub):
    return User((build / "tests/bin/hub_probe").resolve(), tmp_path, hub)


@pytest.fixture
def hold():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def tls_hub(authority, user):
    with Hub(tls_context(authority)) as server:
        server.publish("acme/tiny", MODEL)
        user.env["HF_ENDPOINT"] = server.url
        yield server


class TestModels:
    def test_of_a_repository_of_gguf_files_only_the_named_one_is_fetched(self, user, hub):
        commit = hub.publish("acme/tiny", {"tiny-Q8_0.gguf": b"eight", "small/tiny-Q4_0.gguf": b"four"})
        file, pinned = user.run("hf://acme/tiny/small/tiny-Q4_0.gguf")
        assert Path(file).read_bytes() == b"four" and len(hub.downloads()) == 1
        assert pinned == f"hf://acme/tiny@{commit}/small/tiny-Q4_0.gguf"
        assert user.run(pinned, HF_HUB_OFFLINE=1)[0] == file
        assert "missing.gguf" in user.error(BAD_INPUT, "hf://acme/tiny/missing.gguf")
        assert ".gguf" in user.error(BAD_INPUT, "acme/tiny")

    @pytest.mark.parametrize(
        "files", [MODEL, SHARDED, {"adapter_config.json": b"{}", "adapter_model.safetensors": b"low rank"}]
    )
    def test_only_what_is_read_is_fetched(self, user, hub, files):
        commit = hub.publish("acme/tiny", UNREAD | {"model-3.safetensors": b"stale"} | files)
        folder, pinned = user.run()
        assert contents(folder) == files
        assert len(hub.downloads()) == sum(map(bool, files.values()))
        assert pinned == f"hf://acme/tiny@{commit}"

    @pytest.mark.parametrize("name", ["tokenizer.model", "original/tokenizer.model"])
    def test_a_tokenizer_model_is_fetched_when_it_is_the_only_vocabulary(self, user, hub, name):
        files = {path: data for path, data in SMALL.items() if path != "tokenizer.json"} | {name: b"ranks"}
        hub.publish("acme/tiny", UNREAD | files)
        assert user.model(kind="tokenizer") == files

    def test_a_second_vocabulary_is_left(self, user, hub):
        hub.publish("acme/tiny", SMALL | {"original/tokenizer.model": b"ranks"})
        assert user.model(kind="tokenizer") == SMALL

    @pytest.mark.parametrize(
        "weights",
        [
            {"pytorch_model.bin": b"whole"},
            {"pytorch_model.bin.index.json": b'{"weight_map": {"a": "part-1.bin"}}', "part-1.bin": b"one"},
            {"adapter_config.json": b"{}", "adapter_model.bin": b"low rank"},
        ],
    )
    def test_bin_weights_are_fetched_where_there_are_no_safetensors(self, user, hub, weights):
        hub.publish("acme/tiny", SMALL | weights | {"training_args.bin": b"unread", "optimizer.bin": b"unread"})
        assert user.model() == SMALL | weights

    def test_other_weights_are_refused_before_any_download(self, user, hub):
        hub.publish("acme/tiny", SMALL | {"tf_model.h5": b"weights"})
        assert "has no weights" in user.error(BAD_INPUT)
        assert not hub.downloads()
        assert user.model(kind="tokenizer") == SMALL

    def test_a_revision_with_slashes(self, user, hub):
        commit = hub.publish("acme/tiny", SHARDED, branch="refs/pr/1")
        assert user.model("hf://acme/tiny@refs/pr/1") == SHARDED
        assert (user.repo / "refs/refs/pr/1").read_text() == commit

    def test_a_folder_wins_over_the_hub(self, user, hub):
        (folder := user.home / "acme/tiny").mkdir(parents=True)
        for source in ["acme/tiny", "./acme/tiny/", "~/acme/tiny"]:
            assert user.run(source) == [str(folder)] * 2
        assert not hub.seen
        assert user.model("hf://acme/tiny") == MODEL

    @pytest.mark.parametrize("source", ["./tiny", "../a/b", "/no/such", "~/tiny", "a/b/c", "tiny", "acme/tiny/", ""])
    def test_a_missing_path_asks_nobody(self, user, hub, source):
        assert "no such folder" in user.error(BAD_INPUT, source)
        assert not hub.seen

    def test_refusals_give_a_way_out(self, user, hub):
        assert "neither a folder nor on the hub" in user.error(BAD_INPUT, "acme/other")
        assert 'no branch, tag or commit "v9"' in user.error(BAD_INPUT, "acme/tiny@v9")
        assert "no branch, tag or commit" in user.error(BAD_INPUT, "acme/tiny@" + "0" * 40)
        hub.fail("/resolve/", status=403, headers={"X-Error-Code": "GatedRepo"})
        assert f"gated. Ask for access at {hub.url}/acme/tiny" in user.error(BAD_INPUT)
        hub.token = "another"
        assert "set HF_TOKEN" in user.error(BAD_INPUT)
        assert "check that your token" in user.error(BAD_INPUT, HF_TOKEN=TOKEN)

    def test_masked_hashes_mean_gated_and_are_not_kept(self, user, hub):
        masked = describe(WEIGHTS, b"") | {"lfs": {"oid": "*" * 64}}
        hub.fail("/tree/", status=200, body=json.dumps([masked]).encode())
        assert "gated" in user.error(BAD_INPUT)
        assert user.model() == MODEL

    @pytest.mark.parametrize("change", [{"path": "additional_chat_templates/../../x.jinja"}, {"oid": "../../x"}])
    def test_a_listing_cannot_leave_the_cache(self, user, hub, change):
        hub.fail("/tree/", status=200, body=json.dumps([describe("config.json", b"{}") | change]).encode())
        assert "unsafe" in user.error(FAILED, kind="tokenizer")
        assert not contents(user.home)

    def test_an_index_cannot_name_other_files(self, user, hub):
        hub.publish("acme/tiny", SMALL | {"model.safetensors.index.json": b'{"weight_map": {"a": "../x"}}'})
        assert 'lacks "../x"' in user.error(BAD_INPUT)


class TestCache:
    def test_warm_requests(self, user, hub):
        folder, pinned = user.run()
        hub.seen.clear()
        assert user.run(pinned)[0] == user.run(HF_HUB_OFFLINE=1)[0] == folder
        assert not hub.seen
        assert user.run()[0] == folder
        assert len(hub.seen) == 1
        assert not user.log

    def test_a_new_commit_reuses_blobs(self, user, hub):
        user.run()
        hub.publish("acme/tiny", changed := MODEL | {"config.json": b"[]"})
        assert user.model() == changed
        assert len(hub.downloads(WEIGHTS)) == 1

    def test_variables_choose_the_folder_in_order(self, user):
        for name, below in [("XDG_CACHE_HOME", "huggingface/hub"), ("HF_HOME", "hub"), ("HF_HUB_CACHE", "")]:
            user.env[name] = f"~/{name}"
            assert Path(user.run()[0]).parents[2] == user.home / name / below

    @pytest.mark.parametrize("trouble", ["down", "silent", "busy", "sign-in page", "private"])
    def test_falls_back_after_one_try(self, user, hub, hold, trouble):
        user.run()
        hub.seen.clear()
        faults = {"silent": {"hold": hold}, "busy": {"status": 503}, "private": {"status": 401}}
        hub.fail("/api/", times=9, **faults.get(trouble, {"status": 200, "body": b"<html>"}))
        if trouble == "down":
            hub.stop()
        assert user.model(HF_HUB_ETAG_TIMEOUT=1000) == MODEL
        assert "warning" in user.log and "Using the cached commit" in user.log
        assert len(hub.seen) <= 1

    def test_nothing_cached_is_unreachable(self, user, hub, hold):
        assert "HF_HUB_OFFLINE" in user.error(UNREACHABLE, HF_HUB_OFFLINE="true")
        hub.fail("/api/", hold=hold)
        assert "timed out" in user.error(UNREACHABLE, HF_HUB_ETAG_TIMEOUT=0.2)
        assert len(hub.seen) == 1
        hub.stop()
        assert "The cache doesn't have it" in user.error(UNREACHABLE)

    @pytest.mark.parametrize("lost", ["chat_template.jinja", "model-2.safetensors"])
    def test_half_a_snapshot_is_not_a_model(self, user, hub, lost):
        hub.publish("acme/tiny", SHARDED)
        folder, pinned = user.run()
        Path(folder, lost).write_bytes(b"x")
        assert lost in user.error(UNREACHABLE, pinned, HF_HUB_OFFLINE=1)
        Path(folder, lost).resolve().unlink()
        assert lost in user.error(UNREACHABLE, HF_HUB_OFFLINE=1)
        assert user.model(pinned) == SHARDED

    def test_a_failed_update_keeps_the_old_snapshot(self, user, hub):
        user.run()
        hub.publish("acme/tiny", SHARDED)
        hub.fail("model-2", times=99, status=500, headers=AT_ONCE)
        assert user.model() == MODEL
        assert "Using the cached commit" in user.log
        assert user.model(HF_HUB_OFFLINE=1) == MODEL

    def test_two_processes_download_once(self, user, hub, hold):
        hub.fail(WEIGHTS, hold=hold)
        first = user.start()
        while not hub.downloads(WEIGHTS):
            assert first.poll() is None
            hold.wait(0.01)
        second = user.start()
        assert any("waiting for another process" in line for line in second.stderr)
        hold.set()
        assert contents(user.finish(first)[0]) == contents(user.finish(second)[0]) == MODEL
        assert len(hub.downloads(WEIGHTS)) == 1


class TestTransfers:
    def ranges(self, hub):
        return [seen.headers.get("Range") for seen in hub.downloads(WEIGHTS)]

    def test_cut_connections_resume_while_they_advance(self, user, hub):
        hub.fail(WEIGHTS, times=9, cut_after=1000)
        assert user.model() == MODEL
        assert self.ranges(hub) == [None] + [f"bytes={1000 * n}-" for n in range(1, 10)]

    def test_a_stall_resumes(self, user, hub, hold):
        hub.fail(WEIGHTS, cut_after=1000, hold=hold)
        hub.fail(WEIGHTS, ignore_range=True)
        process = user.start(HF_HUB_DOWNLOAD_TIMEOUT=1)
        process.wait(20)  # The server stays silent for longer.
        assert contents(user.finish(process)[0]) == MODEL
        assert self.ranges(hub) == [None, "bytes=1000-"]

    def test_a_killed_download_resumes(self, user, hub, hold):
        hub.fail(WEIGHTS, cut_after=1000, hold=hold)
        partial = user.repo / "blobs" / f"{BLOB}.incomplete"
        with user.start() as process:
            while not partial.exists() or partial.stat().st_size < 1000:
                assert process.poll() is None
                hold.wait(0.01)
            process.kill()
        assert WEIGHTS in user.error(UNREACHABLE, f"acme/tiny@{hub.commit}", HF_HUB_OFFLINE=1)
        assert user.model() == MODEL
        assert self.ranges(hub) == [None, "bytes=1000-"]

    @pytest.mark.parametrize("size", [1000, 400_000])
    def test_a_damaged_partial_file_is_dropped(self, user, size):
        (user.repo / "blobs").mkdir(parents=True)
        (user.repo / "blobs" / f"{BLOB}.incomplete").write_bytes(bytes(size))
        assert user.model() == MODEL

    @pytest.mark.parametrize("where", ["/revision/", "cursor=", WEIGHTS])
    def test_retries(self, user, hub, where):
        hub.fail(where, status=502, body=b"Bad gateway")
        hub.fail(where, status=429, headers={"Retry-After": "1"})
        assert user.model() == MODEL
        assert "HTTP 429; trying again in 1 s" in user.log

    def test_retries_are_bounded(self, user, hub):
        hub.fail("/api/", status=429, headers={"Retry-After": "86400"})
        assert "limiting requests" in user.error(UNREACHABLE)
        hub.fail(WEIGHTS, times=99, status=503, headers=AT_ONCE)
        assert "HTTP 503" in user.error(UNREACHABLE)
        assert len(hub.downloads(WEIGHTS)) == 8

    @pytest.mark.parametrize("name", ["tokenizer.json", WEIGHTS])
    @pytest.mark.parametrize("damage", [lambda b: b[::-1], lambda b: b[:-1], lambda b: b + bytes(1 << 20)])
    def test_wrong_content_is_never_kept(self, user, hub, name, damage):
        hub.fail(name, times=3, body=damage(MODEL[name]))
        assert "wrong size or hash" in user.error(FAILED)
        assert not list(user.repo.glob(f"blobs/{blob_name(name, MODEL[name])}*"))
        assert user.model() == MODEL

    def test_large_files_show_progress(self, user, hub):
        hub.publish("acme/tiny", SMALL | {WEIGHTS: b"w" * (9 << 20)})
        user.run()
        assert f"{WEIGHTS} 9 MiB of 9 MiB" in user.log


class TestNetwork:
    def test_the_token_stays_with_the_endpoint(self, user, hub):
        with Hub() as hub.elsewhere:
            hub.token = TOKEN
            hub.elsewhere.publish("acme/tiny", UNREAD | MODEL)
            hub.elsewhere.fail(WEIGHTS, status=403, headers={"Retry-After": "1"})
            assert user.model(HF_TOKEN=TOKEN) == MODEL
        assert {seen.path.split("?")[1].split("=")[0] for seen in hub.elsewhere.seen} == {"cursor", "signature"}
        assert TOKEN not in repr(hub.elsewhere.seen)
        assert "HTTP 403" in user.log and "signed-secret" not in user.log
        assert not any(TOKEN.encode() in content for content in contents(user.home).values())

    def test_the_stored_token(self, user, hub):
        hub.token = TOKEN
        user.cache.mkdir(parents=True)
        (user.cache.parent / "token").write_text(TOKEN + "\r\n")
        user.error(BAD_INPUT, HF_TOKEN="wins-over-the-file")
        assert user.model() == MODEL

    @pytest.mark.parametrize(
        "message", ["Invalid credentials in Authorization header", f'User Access Token "{TOKEN}" is expired']
    )
    def test_a_bad_token_is_named_and_a_public_model_needs_none(self, user, hub, message):
        hub.bad_tokens[TOKEN] = message
        hub.token = "another"
        error = user.error(BAD_INPUT, HF_TOKEN=TOKEN)
        assert "expired" in error and "hf auth login" in error and "neither a folder" not in error
        hub.token = None
        hub.seen.clear()
        assert user.model(HF_TOKEN=TOKEN) == MODEL
        assert user.log.count("expired") == 1
        assert ["Authorization" in seen.headers for seen in hub.seen] == [True] + [False] * (len(hub.seen) - 1)

    def test_huggingface_hub_also_tells_a_bad_token_by_that_message(self, user, hub):
        hub.bad_tokens[TOKEN] = "Invalid credentials in Authorization header"
        api = HfApi(endpoint=hub.url)
        with pytest.raises(HfHubHTTPError, match="401") as refusal:
            api.model_info("acme/tiny", token=TOKEN)
        assert not isinstance(refusal.value, RepositoryNotFoundError)
        assert api.model_info("acme/tiny", token=False).sha == hub.commit

    def test_a_renamed_repository_keeps_the_token(self, user, hub):
        hub.token = TOKEN
        hub.fail("/revision/", status=307, headers={"Location": "/api/models/acme/tiny/revision/main"})
        assert user.model(HF_TOKEN=TOKEN) == MODEL

    def test_a_redirect_cannot_read_a_file(self, user, hub):
        (file := user.home / "answer.json").write_text(json.dumps({"sha": hub.commit}))
        hub.fail("/revision/", status=302, headers={"Location": file.as_uri()})
        user.error(UNREACHABLE)

    @pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
    def test_proxy(self, user, hub, variable):
        with Proxy(hub) as proxy:
            user.env[variable] = proxy.url
            user.run(kind="tokenizer", NO_PROXY="127.0.0.1")
            assert not proxy.seen
            assert user.model() == MODEL
            assert proxy.seen

    def test_tls_through_a_proxy(self, user, tls_hub, authority):
        with Proxy(tls_hub) as proxy:
            assert user.model(HTTPS_PROXY=proxy.url, SSL_CERT_DIR=authority / "trusted", HF_TOKEN=TOKEN) == MODEL
        assert {seen.method for seen in proxy.seen} == {"CONNECT"}
        assert TOKEN not in repr(proxy.seen)

    @pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"])
    def test_tls_needs_the_authority(self, user, tls_hub, authority, variable):
        assert "certificate isn't trusted" in user.error(UNREACHABLE)
        assert user.model(**{variable: authority / "trusted/ca.pem"}) == MODEL


class TestData:
    FILES = {
        "dataset_infos.json": b"{}",
        "data/train-1 #é.parquet": b"second",
        "data/train-0.parquet": b"first",
        "data/test-0.parquet": b"held out",
    }

    def test_a_repository_gives_its_training_files(self, user, hub):
        hub.publish("acme/rows", self.FILES, kind="datasets")
        paths = [Path(line) for line in user.run("hf://acme/rows", "data")]
        assert [(p.name, p.read_bytes()) for p in paths] == [
            ("train-0.parquet", b"first"),
            ("train-1 #é.parquet", b"second"),
        ]
        assert len(hub.downloads()) == 2
        user.run("hf://acme/rows", "data", HF_HUB_OFFLINE=1)
        assert "leaving out data/test-0.parquet" in user.log
        (held_out,) = user.run("hf://datasets/acme/rows@main/data/test-*", "data")
        assert held_out == hf_hub_download(
            "acme/rows", "data/test-0.parquet", repo_type="dataset", cache_dir=user.cache, local_files_only=True
        )

    def test_one_cached_shard_is_not_the_data_set(self, user, hub):
        hub.publish("acme/rows", self.FILES, kind="datasets")
        name = "data/train-0.parquet"
        path = hf_hub_download(
            "acme/rows", name, repo_type="dataset", cache_dir=user.cache, endpoint=hub.url, token=False
        )
        assert user.run(f"hf://acme/rows/{name}", "data", HF_HUB_OFFLINE=1) == [path]
        user.error(UNREACHABLE, "hf://acme/rows", "data", HF_HUB_OFFLINE=1)


class TestHuggingfaceHub:
    def test_it_reads_our_cache_offline(self, user, hub):
        folder = user.run()[0]
        hub.stop()
        offline = {"cache_dir": user.cache, "local_files_only": True}
        assert snapshot_download("acme/tiny", allow_patterns=list(MODEL), **offline) == folder
        assert Path(hf_hub_download("acme/tiny", WEIGHTS, **offline)).resolve().name == BLOB
        assert {file.path for file in get_cached_repo_tree("acme/tiny", cache_dir=user.cache)} == set(UNREAD | MODEL)
        report = scan_cache_dir(user.cache)
        assert not report.warnings
        assert [(repo.nb_files, set(repo.refs)) for repo in report.repos] == [(len(MODEL), {"main"})]

    def test_both_write_the_same_cache(self, user, hub):
        def layout(root):
            links = {str(p.relative_to(root)): p.readlink() for p in root.rglob("*") if p.is_symlink()}
            return links, {k: json.loads(v) if k.startswith("trees") else v for k, v in contents(root).items()}

        user.run()
        theirs = user.home / "theirs"
        snapshot_download("acme/tiny", allow_patterns=list(MODEL), cache_dir=theirs, endpoint=hub.url, token=False)
        assert layout(user.repo) == layout(theirs / user.repo.name)

    def test_we_use_its_snapshot(self, user, hub):
        folder = snapshot_download("acme/tiny", cache_dir=user.cache, endpoint=hub.url, token=False)
        hub.seen.clear()
        assert user.run(f"acme/tiny@{hub.commit}")[0] == user.run()[0] == folder
        assert len(hub.seen) == 1

    def test_we_use_its_single_files_once_they_make_a_model(self, user, hub):
        hub.publish("acme/tiny", SHARDED)
        for name in SHARDED:
            user.error(UNREACHABLE, HF_HUB_OFFLINE=1)
            hf_hub_download("acme/tiny", name, cache_dir=user.cache, endpoint=hub.url, token=False)
        hub.seen.clear()
        assert user.model(HF_HUB_OFFLINE=1) == SHARDED
        assert "no list of its files" in user.log
        assert user.model() == SHARDED
        assert not hub.downloads()
        shutil.rmtree(user.repo / "trees")
        next(user.repo.glob("snapshots/*/tokenizer.json")).unlink()
        assert "lacks its tokenizer" in user.error(UNREACHABLE, HF_HUB_OFFLINE=1)

    def test_we_wait_for_its_lock(self, user, hub):
        (locks := user.cache / ".locks" / user.repo.name).mkdir(parents=True)
        with WeakFileLock(locks / f"{BLOB}.lock"):
            process = user.start()
            assert any("waiting for another process" in line for line in process.stderr)
            assert not hub.downloads(WEIGHTS)
        assert contents(user.finish(process)[0]) == MODEL

    def test_the_real_hub(self, user, download):
        name = "HuggingFaceTB/SmolLM2-135M-Instruct"
        theirs = download(name, weights=False)
        user.env = dict(os.environ, HF_HUB_CACHE=user.cache)
        process = user.start(name, "tokenizer")
        if process.wait(120) == UNREACHABLE:
            skip_unless_ci(process.stderr.read())
        folder, pinned = user.finish(process)
        assert pinned == f"hf://{name}@{theirs.name}"
        ours = contents(folder)
        assert {"config.json", "tokenizer.json"} <= set(ours) and WEIGHTS not in ours
        assert ours == {name: (theirs / name).read_bytes() for name in ours}
