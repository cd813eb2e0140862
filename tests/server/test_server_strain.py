"""Idle and slow clients, large requests and shutdown. Each time limit is many times what an idle machine needs."""

import contextlib
import http.client
import json
import resource
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from server_harness import ENDLESS, HELLO, error_of, wait_for_load
from serving_harness import PATIENCE, wait_for

MIB = 1 << 20


def memory(server, name):
    """VmRSS is the resident memory now, and VmHWM its peak."""
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(name))


def post_headers(size, *more):
    return "\r\n".join(["POST /v1/completions HTTP/1.1", f"Content-Length: {size}", *more, "", ""]).encode()


def read_response(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response.status, response.read()


@pytest.fixture
def connect():
    """Opens a socket to a server, and sends it these first bytes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    with contextlib.ExitStack() as clients:

        def connect(server, first=b""):
            client = clients.enter_context(socket.create_connection((server.host, server.port), PATIENCE))
            client.sendall(first)
            return client

        yield connect
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@contextlib.contextmanager
def trickling(*clients):
    """Sends each client's socket a byte five times a second, for at most a minute."""
    done = threading.Event()

    def trickle():
        for _ in range(300):
            for client in clients:
                with contextlib.suppress(OSError):
                    client.send(b" ")
            if done.wait(0.2):
                return

    with ThreadPoolExecutor(1) as pool:
        pool.submit(trickle)
        try:
            yield
        finally:
            done.set()


@pytest.mark.parametrize("descriptors", [None, 512])
def test_idle_connections_and_slow_uploads_hold_up_neither_requests_nor_the_shutdown(start, connect, descriptors):
    limits = {resource.RLIMIT_NOFILE: descriptors} if descriptors else {}
    with start(max_num_seqs=2, max_queue=2, shutdown_timeout=8, limits=limits) as server:
        for index in range(1000):
            connect(server, b"" if index % 2 else b"GET /hea")
        # There are more uploads than the server has threads.
        with trickling(*(connect(server, post_headers(MIB)) for _ in range(300))):
            began = time.monotonic()
            assert server.request("/health").status == 200
            assert server.complete("abc", max_tokens=2).token_ids
            assert time.monotonic() - began < 8  # A stalled client is dropped after 10 seconds.
            server.process.terminate()
            assert server.process.wait(8) == 0
        assert "--shutdown-timeout has passed" not in server.log


def test_a_request_must_arrive_in_time_however_it_is_spaced(server, connect):
    headers, body = connect(server, b"POST /v1/completions HTTP/1.1\r\nX-Slow:"), connect(server, post_headers(MIB))
    with trickling(headers, body):
        began = time.monotonic()
        status, text = read_response(body)
        assert (status, json.loads(text)["error"]["code"]) == (408, "request_timeout")
        with contextlib.suppress(ConnectionResetError):
            assert headers.recv(1) == b""
        assert time.monotonic() - began < 40


def test_a_second_signal_stops_at_once(start):
    with start(shutdown_timeout=PATIENCE) as server, contextlib.closing(server.send("/v1/completions", ENDLESS)):
        wait_for_load(server, 1)
        server.process.terminate()
        wait_for(lambda: server.request("/health").status == 503, "the drain")
        server.process.terminate()
        assert server.process.wait(20) == 128 + 15


def test_pipelining_http_1_0_and_expect(server, connect):
    body = json.dumps({"prompt": "a", "max_tokens": 2, "logprobs": 1}).encode()
    client = connect(server, (post_headers(len(body)) + body) * 2 + b"GET /health HTTP/1.0\r\n\r\n")
    assert client.makefile("rb").read().count(b"HTTP/1.1 200 OK") == 3

    client = connect(server, post_headers(len(body)).replace(b"1.1", b"1.0") + body)
    assert json.loads(client.makefile("rb").read().split(b"\r\n\r\n", 1)[1])["choices"][0]["logprobs"]["tokens"]

    client = connect(server, post_headers(len(body), "Expect: 100-continue"))
    assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(body)
    assert read_response(client)[0] == 200
    assert connect(server, post_headers(5 * MIB, "Expect: 100-continue")).recv(100).startswith(b"HTTP/1.1 413")


def test_the_body_of_a_refused_request_is_never_taken_for_a_request(server, connect):
    inner = b"GET /health HTTP/1.1\r\n\r\n"
    client = connect(server, post_headers(len(inner)).replace(b"completions", b"absent") + inner)
    client.shutdown(socket.SHUT_WR)
    replies = client.makefile("rb").read()
    assert replies.startswith(b"HTTP/1.1 404") and replies.count(b"HTTP/1.1") == 1


def test_large_bodies_are_held_up_to_a_limit_that_spares_small_ones(start, connect):
    def large():
        return server.request("/v1/completions", json.dumps({"prompt": "a", "max_tokens": 1}).ljust(size))

    size = 256 << 10
    with start(max_body_size=size) as server:
        uploads = [connect(server, post_headers(size) + b" " * (size - 1000)) for _ in range(32)]
        with trickling(*uploads):
            # An upload that is still being read may be the one that is refused, so another takes its place.
            while (response := large()).status == 200 and len(uploads) < 200:
                uploads.append(connect(server, post_headers(size) + b" " * (size - 1000)))
            assert error_of(response, 429) and server.complete("abc", max_tokens=1).token_ids
        for upload in uploads:
            upload.close()
        wait_for(lambda: large().status == 200, "room for a large body")


@pytest.mark.unsanitized
@pytest.mark.parametrize("gigabytes", [5, 9])
def test_oversized_prompts_are_refused_with_memory_flat_under_a_limit_on_address_space(start, gigabytes):
    limits = {resource.RLIMIT_AS: gigabytes * 10**9}
    with start(limits=limits, kv_cache_memory_bytes=None) as server, ThreadPoolExecutor(16) as pool:
        assert server.complete("abc", max_tokens=2).token_ids
        before = memory(server, "VmHWM")
        word = "a" * 4_000_000
        for path, body in [("", {"prompt": word}), ("/chat", {"messages": [{"role": "user", "content": word}]})]:
            for response in pool.map(server.request, [f"/v1{path}/completions"] * 16, [body] * 16):
                assert error_of(response, 400)["code"] == "context_length_exceeded"
        assert memory(server, "VmHWM") - before < 256 * MIB  # The bodies themselves are 61 MiB.
        assert server.complete("abc", max_tokens=2).token_ids


@pytest.mark.parametrize("letter", ["a", "é", "<end>"])
def test_a_long_prompt_that_just_fits_is_not_refused(start, tokenizer, letter):
    """The early estimate may split a character or a token. The unsupported `suffix` is refused after that estimate and
    before any generation, which shows that the prompt passed."""
    context, prompt = 150_000, letter * 1000
    prompt *= context // len(tokenizer.encode(prompt))
    with start(max_model_len=context) as server:
        assert error_of(server.request("/v1/completions", {"prompt": prompt, "suffix": "a"}), 400)["param"] == "suffix"
        refusal = error_of(server.request("/v1/completions", {"prompt": prompt * 2, "suffix": "a"}), 400)
        assert refusal["code"] == "context_length_exceeded"


@pytest.mark.unsanitized
def test_logprobs_take_little_memory_and_too_many_are_refused_before_the_work(start):
    body = {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    with start() as server:
        assert server.request("/v1/chat/completions", body | {"max_tokens": 2}).status == 200
        before = memory(server, "VmHWM")
        reply = server.request("/v1/chat/completions", body | {"max_tokens": 64}).json()
        tokens = [token for choice in reply["choices"] for token in choice["logprobs"]["content"]]
        assert len(tokens) == 128 * 64 and {len(token["top_logprobs"]) for token in tokens} == {20}
        # The allowance for each token includes its keys and values.
        assert memory(server, "VmHWM") - before < len(tokens) * 4096

        steps = server.metric("graft:steps_total")
        assert error_of(server.request("/v1/chat/completions", body), 400)["param"] == "max_tokens"
        assert server.metric("graft:steps_total") == steps


def test_an_idle_server_frees_an_unloaded_adapter(start, files):
    def await_loaded(count):
        deadline = time.monotonic() + 15
        while server.metric("graft:adapters_loaded") != count:
            assert time.monotonic() < deadline
            time.sleep(0.02)

    with start(["a", "b"], adapter_dir=files.inside) as server:
        assert server.metric("graft:adapters_loaded") == 2 and server.unload("a").status == 200
        await_loaded(1)
        with contextlib.closing(server.send("/v1/completions", ENDLESS | {"model": "b"})):
            wait_for_load(server, 1)
            assert server.unload("b").status == 200 and server.metric("graft:adapters_loaded") == 1
        await_loaded(0)
