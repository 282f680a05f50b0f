"""A trainer's calls, in SGLang's form over HTTP and through our gRPC clients."""

import asyncio
import concurrent.futures
import functools

import grpc
import pytest

from specjax import InputError
from specjax.runner.live_weights import LiveWeights
from specjax_serving.client import AsyncClient, Client, SamplingParams
from specjax_serving.options import ServerOptions
from tests.serving.support import eventually, grpc_error, http, running
from tests.support.engines import TINY, tiny_engine
from tests.support.updates import PARAMS, PROMPTS, outputs, trained

KEY = {"Authorization": "Bearer secret"}
ROUTES = {
    "/update_weights_from_disk": {"model_path": str(TINY)},
    "/update_drafter_from_disk": {"model_path": str(TINY)},
    "/pause_generation": {},
    "/continue_generation": {},
    "/release_memory_occupation": {},
    "/resume_memory_occupation": {},
    "/abort_request": {"abort_all": True},
}
SAMPLING = {"max_new_tokens": PARAMS.max_new_tokens, "seed": PARAMS.seed, "ignore_eos": True}
REQUEST = {"input_ids": PROMPTS[0], "sampling_params": SAMPLING}


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    """A folder, and the tokens that a fresh engine gives for it."""
    with tiny_engine(folder := trained(TINY, tmp_path_factory.mktemp("new"))) as engine:
        return str(folder), outputs(engine)[0][0]


@pytest.fixture
def trainable():
    flags = {"api_key": "secret", "enable_weight_updates": True}
    with tiny_engine() as engine, running(engine, **flags) as server:
        yield server


def calls_of(client):
    others = client.pause, client.resume, client.release_memory, client.resume_memory
    updates = client.update_weights, client.update_drafter
    return *(functools.partial(update, TINY) for update in updates), *others


def test_they_are_off_without_the_flag_and_need_the_key_with_it(server, trainable):
    for where, status, code in ((server, 403, "PERMISSION_DENIED"), (trainable, 401, None)):
        for path, body in ROUTES.items():
            assert http(where.http_address, path, body)[0] == status
        with Client(where.grpc_address) as client:
            for call in calls_of(client):
                assert grpc_error(call).code().name == (code or "UNAUTHENTICATED")
            assert where.service.engine.weight_version == "0"
    with pytest.raises(InputError, match="enable_weight_updates: needs api_key"):
        ServerOptions(enable_weight_updates=True)


def test_sglangs_sequence_of_a_training_step(trainable, new):
    folder, tokens = new
    call = functools.partial(http, trainable.http_address, headers=KEY)
    before = call("/model_info")[1]
    assert call("/generate", REQUEST)[1]["meta_info"]["weight_version"] == "0"

    assert call("/release_memory_occupation", b"") == (200, None)
    status, refusal = call("/generate", REQUEST)
    assert (status, "released" in refusal["error"]["message"]) == (503, True)
    assert call("/health")[0] == 200
    assert call("/resume_memory_occupation", {"tags": ["weights"]}) == (200, None)
    paused = {"message": "Generation paused successfully.", "status": "ok"}
    assert call("/pause_generation", {"mode": "retract"}) == (200, paused)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(call, "/generate", REQUEST)
        eventually(lambda: call("/server_info")[1]["waiting_requests"])
        update = {"model_path": folder, "weight_version": "step-1", "flush_cache": False}
        status, reply = call("/update_weights_from_disk", update)
        assert (status, reply["success"], reply["num_paused_requests"]) == (200, True, 1)
        assert call("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})[0] == 200
        assert call("/server_info")[1]["paused"]
        assert call("/continue_generation", {})[1]["status"] == "ok"
        answer = waiting.result()[1]
    assert (answer["output_ids"], answer["meta_info"]["weight_version"]) == (tokens, "step-1")
    completion = call("/v1/completions", {"prompt": "hi", "max_tokens": 1})[1]
    assert completion["metadata"] == {"weight_version": "step-1"}
    after = call("/model_info")[1]
    assert (after["weight_version"], after["model_path"]) == ("step-1", folder)
    assert after["fingerprint"] != before["fingerprint"]
    assert call("/update_weights_from_disk", {"model_path": str(TINY)})[1]["weight_version"] == "2"
    assert call("/model_info")[1]["fingerprint"] == before["fingerprint"]


def test_the_server_follows_an_update_that_its_own_process_makes(trainable, new):
    call = functools.partial(http, trainable.http_address, headers=KEY)
    before = call("/model_info")[1]
    trainable.service.engine.update_weights(new[0])
    after = call("/model_info")[1]
    assert after["model_path"] == new[0]
    assert after["fingerprint"] != before["fingerprint"]


def test_no_request_walks_the_weights_of_a_model_that_nobody_was_given(trainable, monkeypatch):
    monkeypatch.setattr(LiveWeights, "is_intact", lambda _: False)
    for path, body in (("/model_info", None), ("/server_info", None), ("/generate", REQUEST)):
        assert http(trainable.http_address, path, body, headers=KEY)[0] == 200


def test_refusals_aborts_and_keeping_the_pause(trainable, new, tmp_path):
    call = functools.partial(http, trainable.http_address, headers=KEY)
    engine = trainable.service.engine
    for body in ({}, {"model_path": str(tmp_path), "keep_pause": True}):
        status, reply = call("/update_weights_from_disk", body)
        assert (status, reply["success"], engine.is_paused) == (400, False, False)
    assert call("/pause_generation", {"mode": "later"})[0] == 400
    assert call("/release_memory_occupation", {"tags": ["optimizer"]})[0] == 400
    assert call("/update_weights_from_disk", {"model_path": new[0], "keep_pause": True})[0] == 200
    assert engine.is_paused
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for path in ("/pause_generation", "/abort_request"):
            waiting = pool.submit(call, "/generate", REQUEST)
            eventually(lambda: engine.stats().waiting)
            assert call(path, ROUTES[path])[0] == 200
            assert waiting.result()[1]["meta_info"]["finish_reason"] == {"type": "abort"}


def test_both_grpc_clients(trainable, new):
    folder, tokens = new

    async def step():
        async with AsyncClient(trainable.grpc_address, api_key="secret") as client:
            await client.pause()
            await client.release_memory()
            version = await client.update_weights(folder, version="a")
            await client.resume_memory()
            await client.resume()
            return version

    assert asyncio.run(step()) == "a"
    with Client(trainable.grpc_address, api_key="secret") as client:
        generate = functools.partial(client.generate, PROMPTS[0], SamplingParams(**SAMPLING))
        client.release_memory(weights=False)
        client.resume_memory(cache=False)
        assert "KV cache is released" in grpc_error(generate).details()
        client.resume_memory()
        (sample,) = generate()
        assert (list(sample.token_ids), list(sample.summary.weight_versions)) == (tokens, ["a"])
        client.pause("finish")
        assert client.server_info().paused
        client.resume()
        refused = grpc_error(lambda: client.update_weights(TINY, running="later"))
        assert refused.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert client.update_weights(TINY) == client.model_info().weight_version == "2"


def test_processed_logprobs_and_scoring_pass_through(server):
    greedy = {"max_new_tokens": 3, "top_k": 1, "logprobs_mode": "processed"}
    body = {"input_ids": [5, 6], "sampling_params": greedy, "return_logprob": True}
    found = http(server.http_address, "/generate", body)[1]["meta_info"]["output_token_logprobs"]
    assert [row[0] for row in found] == [0, 0, 0]
    body = {"prompt": [5, 6], "max_tokens": 3, "top_k": 1, "logprobs": 2, "ignore_eos": True}
    reply = http(server.http_address, "/v1/completions", body | {"logprobs_mode": "processed"})[1]
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [0, 0, 0]
    with Client(server.grpc_address) as client:
        (sample,) = client.generate([5, 6], SamplingParams(logprobs=True, **greedy))
        assert [row.logprob for row in sample.logprobs] == [0, 0, 0]
        (sample,) = client.generate(
            [5, 6, 7], SamplingParams(score_only=True, prompt_logprobs=True)
        )
        assert (len(sample.token_ids), len(sample.prompt_logprobs)) == (0, 2)
