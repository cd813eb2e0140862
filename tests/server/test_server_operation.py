"""Running a server: metrics, access control, and shutting down."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from prometheus_client.utils import floatToGoString
from server_harness import ENDLESS, KEY, error_of, generated, streamed, wait_for_load
from serving_harness import PATIENCE, wait_for


def test_metrics_count_a_request(server):
    wait_for_load(server, 0)
    expected = {"vllm:prompt_tokens_total": 3, "vllm:generation_tokens_total": 5, "vllm:request_success_total": 1}
    expected |= {"vllm:request_prompt_tokens_sum": 3, "vllm:request_generation_tokens_sum": 5}
    expected |= {"vllm:time_to_first_token_seconds_count": 1, "vllm:inter_token_latency_seconds_count": 4}
    expected |= {"vllm:e2e_request_latency_seconds_count": 1, "graft:models_per_step_count": 5}
    before = {name: server.metric(name) for name in expected}
    server.complete("abc", max_tokens=5, ignore_eos=True)
    assert {name: server.metric(name, model_name="base") - before[name] for name in expected} == expected

    bounds = [sample.labels["le"] for sample in server.metrics() if "le" in sample.labels]
    assert "1.0" in bounds and bounds == [floatToGoString(bound) for bound in bounds]  # vLLM writes them with this.

    name, mixed = 'a "quoted" \\ name', server.steps_mixing(2)
    assert server.load(name, "b").status == 200
    with contextlib.closing(server.send("/v1/completions", ENDLESS | {"model": name})):
        wait_for_load(server, 1)
        assert server.metric("vllm:lora_requests_info", running_lora_adapters=name)
        server.complete("abc", max_tokens=5, ignore_eos=True)
    assert server.steps_mixing(2) == mixed + 5 and server.unload(name).status == 200


def test_the_key_guards_all_but_health_and_the_page(small):
    for given in [None, KEY, "Bearer ", f"Bearer {KEY[:-1]}", f"Bearer {KEY}{KEY}", f"Basic: {KEY}"]:
        headers = {"Authorization": given}
        for path, body in [("/v1/models", None), ("/metrics", None), ("/v1/completions", {"prompt": "a"})]:
            error_of(small.request(path, body, headers=headers), 401)
        assert small.request("/health", headers=headers).status == small.request("/", headers=headers).status == 200
    with pytest.raises(openai.AuthenticationError):
        small.client.with_options(api_key="wrong").models.list()
    assert small.request("/v1/models", headers={"Host": "proxy.example"}).status == 200
    assert KEY not in small.log


def test_only_this_machine_and_the_servers_own_page_may_ask(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    body, own, rebound = {"prompt": "a", "max_tokens": 1}, f"localhost:{server.port}", f"site.example:{server.port}"
    assert server.request("/v1/completions", body, headers={"Host": own, "Origin": f"http://{own}"}).status == 200
    for origin in ["http://site.example", "null", "http://127.0.0.1:1"]:
        error_of(server.request("/v1/completions", body, headers={"Origin": origin}), 403)
    error_of(server.request("/v1/completions", body, headers={"Host": rebound, "Origin": f"http://{rebound}"}), 403)
    error_of(server.request("/v1/models", headers={"Host": rebound}), 403)


def test_a_port_in_use_is_refused(server, build, files):
    command = [build / "bin" / "graft", "serve", files.model, "--port", str(server.port)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 2 and "--port" in result.stderr


def test_sigterm_lets_open_requests_finish(start, base):
    with start(max_num_seqs=1, shutdown_timeout=PATIENCE) as server, ThreadPoolExecutor() as pool:
        with contextlib.closing(server.send("/v1/completions", ENDLESS)):
            wait_for_load(server, 1)
            whole = pool.submit(server.complete, [5, 9], max_tokens=12)
            chunks = pool.submit(streamed, server, [5, 9], max_tokens=12)
            wait_for_load(server, 1, 2)
            server.process.terminate()
            wait_for(lambda: server.request("/health").status == 503, "the drain")
            error_of(server.request("/v1/completions", {"prompt": "a"}), 503)
        assert whole.result().token_ids == generated(base, [5, 9])
        assert [id for chunk in chunks.result() for id in chunk.token_ids] == whole.result().token_ids
        assert server.process.wait(PATIENCE) == 0


def test_requests_that_outlast_the_drain_are_told(start):
    with start(shutdown_timeout=1) as server, ThreadPoolExecutor() as pool:
        replies = [pool.submit(server.complete, **ENDLESS), pool.submit(streamed, server, **ENDLESS)]
        wait_for_load(server, 2)
        server.process.terminate()
        for reply in replies:
            with pytest.raises(openai.APIError, match="shutting down"):
                reply.result()
        assert server.process.wait(PATIENCE) == 0
