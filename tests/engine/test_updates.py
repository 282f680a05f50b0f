"""New weights in a live engine, pausing it, and lending its memory."""

import concurrent.futures
import dataclasses
import functools
import gc
import weakref

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from specjax import Engine, EngineError, InputError, StandaloneDrafter, load_model, load_tokenizer
from specjax.engine import residence
from specjax.loading.formats import tensors as tensor_files
from tests.support.engines import FIXTURES, TINY, assert_idle, copy_of, on_core, tiny_engine
from tests.support.quantized import assert_same_weights
from tests.support.updates import (
    PARAMS,
    PROMPTS,
    bits,
    compiled_functions,
    outputs,
    tensors_in,
    trained,
)

DRAFTERS = FIXTURES / "drafters"
EXACT = {"dtype": "bfloat16"}  # On the CPU's own kernels, recomputing a request keeps its bits.
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def new_folder(tmp_path_factory):
    return trained(TINY, tmp_path_factory.mktemp("new"))


@pytest.fixture(scope="module")
def old():
    with tiny_engine(**EXACT) as engine:
        return outputs(engine)


@pytest.fixture(scope="module")
def fresh(new_folder):
    with tiny_engine(new_folder, **EXACT) as engine:
        yield engine


@pytest.fixture
def live():
    with tiny_engine(**EXACT) as engine:
        yield engine


def begun(engine, prompts=PROMPTS, params=PARAMS):
    """A stream in a paused engine, whose requests have run for five steps."""
    engine.pause()
    stream = engine.stream(prompts, params)

    def run(core):
        core.lift("pause")
        for _ in range(5):
            core.step()
        core.hold("pause")

    on_core(engine, run)
    return stream


def results_of(stream):
    ended = {delta.index: delta.result for delta in stream if delta.result}
    return [ended[i] for i in range(len(ended))]


def test_an_updated_engine_equals_a_fresh_one_and_compiles_nothing(live, fresh, old, new_folder):
    new = outputs(fresh)
    assert outputs(live) == old != new
    arrays = jax.tree.map(jnp.asarray, tensors_in(new_folder))
    steps = live.stats().compile_seconds
    sources = [(arrays, new), (TINY, old), (load_model(new_folder), new), (tensors_in(TINY), old)]
    for count, (weights, expected) in enumerate(sources, 1):
        assert live.update_weights(weights) == live.weight_version == str(count)
        results = live.generate(PROMPTS, PARAMS)
        assert bits(results) == expected
        assert results[0].cached_tokens == 0
        assert [result.weight_versions for result in results] == [(str(count),)] * 2
    assert live.stats().compile_seconds == steps
    with compiled_functions() as names:
        assert live.update_weights(arrays, version="step-7") == "step-7"
        assert outputs(live) == new
    assert names == []


def test_a_trainers_mesh_does_not_reach_the_engine(fresh, old, new_folder):
    mesh = jax.make_mesh((2,), ("fsdp",), devices=jax.devices()[-2:])
    with jax.set_mesh(mesh), tiny_engine(**EXACT) as engine, engine.sibling() as sibling:
        engine.update_weights(jax.device_put(tensors_in(new_folder), jax.P("fsdp")))
        assert outputs(sibling) == outputs(fresh)
        assert engine.fingerprint == fresh.fingerprint
        engine.update_weights(load_model(TINY))
        assert outputs(engine) == old
        assert jax.sharding.get_mesh() == mesh


def test_the_path_and_the_fingerprint_follow_the_weights(live, fresh, new_folder):
    first = live.model_path, live.fingerprint
    live.update_weights(new_folder)
    assert (live.model_path, live.fingerprint) == (str(new_folder), fresh.fingerprint) != first
    live.update_weights(tensors_in(TINY))
    live.release_memory()
    assert [first, (live.model_path, live.fingerprint)] == [(str(TINY), first[1]), ("", first[1])]


def test_requests_run_while_an_update_downloads(live, old, new_folder, monkeypatch):
    def download(*_, **__):
        holds.append(on_core(live, lambda core: set(core.holds)))
        return str(new_folder)

    holds = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    live.update_weights("someone/policy")
    assert holds[0] == set()
    assert outputs(live) != old


def test_old_weights_are_freed_one_at_a_time_where_memory_is_short(live, new_folder, monkeypatch):
    monkeypatch.setattr(residence, "free_bytes_per_device", lambda *_: 0)
    before = [weakref.ref(x) for x in jax.tree.leaves(live.model)]
    alive = []
    read = tensor_files._read
    monkeypatch.setattr(
        tensor_files,
        "_read",
        lambda *args: alive.append(sum(x() is not None for x in before)) or read(*args),
    )
    live.update_weights(new_folder)
    assert set(range(len(before) + 1)) <= set(alive)
    assert_same_weights(live.model, load_model(new_folder, **EXACT))


def _without(tensors, name):
    return {key: x for key, x in tensors.items() if key != name}


def _deleted(array):
    (array := jnp.array(array)).delete()
    return array


def _on_device_with(tensors, value):
    """In the second layer, whose weights have the forms of the first's."""
    arrays = {name: jnp.asarray(x, jnp.float32) for name, x in tensors.items()}
    return arrays | {DOWN: arrays[DOWN].at[-1, -1].set(value)}


BAD = {
    f"missing tensors: {DOWN}": lambda x: _without(x, DOWN),
    "unused tensors: adapter": lambda x: x | {"adapter": x[DOWN]},
    f"{DOWN}: has shape": lambda x: x | {DOWN: x[DOWN][1:]},
    f"{DOWN}: has type int32": lambda x: x | {DOWN: x[DOWN].astype(np.int32)},
    f"{DOWN}: must be a JAX or NumPy array": lambda x: x | {DOWN: x[DOWN].tolist()},
    f"{DOWN}: has been deleted": lambda x: x | {DOWN: _deleted(x[DOWN])},
    "norm.scale: holds NaN": lambda x: x | {"model.norm.weight": x["model.norm.weight"] * np.nan},
    "layers.1.mlp.down: holds NaN or infinity": lambda x: _on_device_with(x, np.nan),
    "layers.1.mlp.down: holds NaN": lambda x: _on_device_with(x, np.finfo(np.float32).max),
    r"NNX state; pass nnx\.merge": lambda _: nnx.state(load_model(TINY)),
    "weights: must be a model, a folder or a mapping": lambda x: list(x.values()),
    "weights: belong to another architecture": lambda _: load_model(FIXTURES / "qwen2"),
    "weights: .* is not a folder with a config.json": lambda _: FIXTURES,
}


def test_a_bad_update_changes_nothing_and_aborts_nothing(live, old, new_folder, tmp_path):
    stream = begun(live)
    for message, spoil in BAD.items():
        with pytest.raises(InputError, match=message):
            live.update_weights(spoil(tensors_in(new_folder)), running="abort")
    with pytest.raises(InputError, match="whose norm_eps differ"):
        live.update_weights(copy_of("qwen3", tmp_path, rms_norm_eps=0.1), running="abort")
    with pytest.raises(InputError, match="is quantized, and the engine's is bfloat16"):
        live.update_weights(load_model(TINY, quantization="fp8", **EXACT), running="abort")
    with pytest.raises(InputError, match="can't finish while the engine is paused"):
        live.update_weights(new_folder)
    live.resume()
    assert bits(results_of(stream)) == old
    assert live.weight_version == "0"


def test_an_update_that_fails_half_way_stops_the_engine_until_the_next(new_folder, monkeypatch):
    def read_once(file, *where):
        reads.append(where)
        if len(reads) > len(set(reads)) + 3:  # The fourth tensor that is read again.
            raise InputError(str(file), "can't be read")
        return read(file, *where)

    reads, read = [], tensor_files._read
    with tiny_engine(**EXACT) as engine:
        monkeypatch.setattr(residence, "free_bytes_per_device", lambda *_: 0)
        monkeypatch.setattr(tensor_files, "_read", read_once)
        with pytest.raises(InputError, match="can't be read"):
            engine.update_weights(new_folder)
        monkeypatch.undo()
        for call in (lambda: outputs(engine), engine.resume_memory, engine.warm_up):
            with pytest.raises(EngineError, match="failed half way"):
                call()
        engine.update_weights(new_folder)
        assert_same_weights(engine.model, load_model(new_folder, **EXACT))
        assert not on_core(engine, lambda core: core.holds)


def test_submitted_requests_finish_first_and_later_ones_wait(live, fresh, old, new_folder):
    stream = live.stream(PROMPTS * 8, PARAMS)  # Most of them wait for a slot.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        updated = pool.submit(live.update_weights, new_folder)
        while not (updated.done() or on_core(live, lambda core: core.holds)):
            pass
        later = live.generate(PROMPTS, PARAMS)
    assert bits(first := results_of(stream)) == old * 8
    assert {result.weight_versions for result in first} == {("0",)}
    assert (bits(later), later[0].weight_versions) == (outputs(fresh), (updated.result(),))


def assert_went_on(results, old, fresh):
    """The old weights' tokens, and then the new weights' logprobs given all that came before."""
    for prompt, result, (tokens, logprobs) in zip(PROMPTS, results, old, strict=True):
        assert result.weight_versions == ("0", "1")
        _, start = result.weight_version_starts
        assert 0 < start < len(tokens)
        assert result.token_ids[:start] == tokens[:start]
        assert result.logprobs[:start] == logprobs[:start]
        scoring = dataclasses.replace(PARAMS, prompt_logprobs=True, max_new_tokens=1)
        (scored,) = fresh.generate([prompt + result.token_ids], scoring)
        assert result.logprobs[start:] == scored.prompt_logprobs.logprobs[len(prompt) + start - 1 :]


def test_requests_may_go_on_without_any_old_page(live, fresh, old, new_folder):
    stream = begun(live)
    live.update_weights(new_folder, running="continue")
    assert live.is_paused
    live.resume()
    assert_went_on(results_of(stream), old, fresh)
    assert outputs(live) == outputs(fresh)
    assert_idle(live)


def test_requests_may_be_aborted(live, new_folder):
    stream = begun(live)
    live.update_weights(new_folder, running="abort")
    found = [(x.finish_reason, x.weight_versions) for x in results_of(stream)]
    assert found == [("abort", ("0",))] * 2


OTHER_STATE = {
    "qwen3_5": {"speculative_num_steps": 1, "speculative_eagle_topk": 1, "quantization": "fp8"},
    "gemma4": {
        "speculative_draft_model_path": DRAFTERS / "gemma4-assistant",
        "speculative_num_steps": 1,
        "speculative_eagle_topk": 1,
        "swa_full_tokens_ratio": 0.5,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_STATE)
def test_snapshots_windows_scales_heads_and_borrowed_weights_follow(name, tmp_path):
    options = EXACT | {"kv_cache_dtype": "fp8_e4m3"} | OTHER_STATE[name]
    folder = trained(FIXTURES / name, tmp_path)
    with tiny_engine(FIXTURES / name, **options) as live, tiny_engine(folder, **options) as fresh:
        old = outputs(live)
        assert live.generate(PROMPTS, PARAMS)[0].cached_tokens
        assert live.stats().snapshots or live.stats().window_pages
        stream = begun(live)
        live.release_memory()
        live.update_weights(tensors_in(folder), running="continue")
        live.resume_memory()
        live.resume()
        assert_went_on(results_of(stream), old, fresh)
        assert outputs(live) == outputs(fresh)
        launched = (on_core(x, lambda core: core.runner._weights) for x in (live, fresh))
        assert_same_weights(*launched)


def test_siblings_and_replicas_all_follow(fresh, new_folder):
    with tiny_engine(dp_size=2, **EXACT) as engine, engine.sibling() as sibling:
        with pytest.raises(InputError, match="while a sibling runs on them"):
            engine.release_memory()
        sibling.update_weights(load_model(new_folder))
        assert engine.weight_version == "1"
        sibling.release_memory(weights=False)
        expected = jax.tree.leaves(fresh.model)
        for each in (engine, sibling):
            bound = each._on_each(lambda core: core.runner._weights["forward"])
            assert [x[0].devices() for x in bound] == [{device} for device in jax.devices()[:2]]
            for weights in bound:
                assert_same_weights(weights, expected)
        sibling.close()
        engine.release_memory()
        engine.resume_memory()
        assert outputs(engine) == outputs(fresh)


def test_an_engine_copies_a_model_in_memory(old):
    model = load_model(TINY, **EXACT)
    sizes = {"context_length": 128, "page_size": 16, "max_running_requests": 2}
    sizes |= {"chunked_prefill_size": 32, "disable_adaptive_width": True}
    with Engine(model, **sizes) as engine:
        drafter = StandaloneDrafter(model, 1)
        with Engine(model, drafter=drafter, tokenizer=load_tokenizer(TINY), **sizes) as other:
            assert other.drafter.model.embedding is other.model.embedding
        for array in jax.tree.leaves(model):
            array.delete()
        assert outputs(engine) == old
        assert engine.generate(["Hello"], PARAMS)[0].text
    with pytest.raises(InputError, match="load_format: doesn't apply to a model in memory"):
        Engine(load_model(TINY), load_format="dummy")
    quantized = {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3", "tp_size": 2}
    with Engine(load_model(TINY), **sizes | quantized) as engine:
        assert_same_weights(engine.model, load_model(TINY, **quantized))


def test_changing_the_model_by_other_means_raises(live, fresh, old, new_folder):
    new = load_model(new_folder, **EXACT)
    with pytest.raises(AttributeError, match="update_weights"):
        live.model = new
    nnx.jit(lambda model: model.norm.scale[...].sum())(live.model)
    assert outputs(live) == old
    changes = (
        lambda: nnx.update(live.model, nnx.state(new)),
        lambda: setattr(live.model.layers[0], "mlp", load_model(TINY, **EXACT).layers[1].mlp),
        lambda: live.model.norm.scale.get_value().delete(),
    )
    for i, change in enumerate(changes):
        change()
        with pytest.raises(InputError, match=r"engine\.model was changed in place or donated"):
            outputs(live)
        live.update_weights(new if i else live.model)
        assert outputs(live) == outputs(fresh)
    live.close()
    nnx.update(live.model, nnx.state(load_model(TINY, **EXACT)))
    with live.sibling() as sibling:  # No engine was running on the model, so this works.
        assert outputs(sibling) == old


def test_a_paused_engine_runs_nothing_and_loses_nothing(live, old):
    stream = begun(live)
    rows = live.stats().rows
    later, dropped = live.stream(PROMPTS, PARAMS), live.stream(PROMPTS, PARAMS)
    dropped.abort()
    assert [x.finish_reason for x in results_of(dropped)] == ["abort"] * 2
    stats = live.stats()
    assert (stats.running, stats.waiting, stats.rows) == (2, 2, rows)
    live.pause("finish")
    assert bits(results_of(stream)) == old
    assert live.stats().waiting == 2
    live.resume()
    assert bits(results_of(later)) == old
    stream = begun(live)
    live.pause("abort")
    assert [x.finish_reason for x in results_of(stream)] == ["abort"] * 2
    stream = live.stream(PROMPTS, PARAMS)
    live.close()
    assert [x.finish_reason for x in results_of(stream)] == ["abort"] * 2
    with pytest.raises(EngineError, match="closed"):
        live.update_weights(TINY)


def test_released_memory_is_freed_and_comes_back(live, old):
    def held(core):
        return [list(map(weakref.ref, jax.tree.leaves(x))) for x in (core.runner.state, live.model)]

    stream = begun(live)
    cache, weights = on_core(live, held)
    live.release_memory(weights=False)
    gc.collect()
    assert not any(x() is not None for x in cache)
    assert all(x() is not None for x in weights)
    live.release_memory()
    assert not any(x() is not None for x in weights)
    live.resume()
    with pytest.raises(EngineError, match="weights are released"):
        outputs(live)
    update = functools.partial(live.update_weights, running="continue")
    for use in (update, lambda model: model.logprobs([[1, 2]])):
        with pytest.raises(InputError, match="none until resume_memory"):
            use(live.model)
    live.resume_memory(cache=False)
    with pytest.raises(EngineError, match="KV cache is released"):
        outputs(live)
    live.resume_memory()
    results = results_of(stream)
    assert (bits(results), results[0].weight_versions) == (old, ("0",))
    with compiled_functions() as names:
        live.release_memory()
        live.resume_memory()
        assert outputs(live) == old
    assert names == []


@pytest.mark.slow
def test_a_new_drafter_changes_the_drafts_and_no_output(old, new_folder):
    options = {"speculative_draft_model_path": new_folder, "speculative_num_steps": 2}
    with tiny_engine(**EXACT | options) as engine:
        poor = engine.generate(PROMPTS, PARAMS)
        poor_drafter = engine.drafter
        steps = engine.stats().compile_seconds
        stream = begun(engine)
        engine.update_drafter(perfect := load_model(TINY, dtype="float32"))
        for array in jax.tree.leaves(perfect):
            array.delete()
        engine.resume()
        assert bits(results_of(stream)) == bits(poor) == old
        rejected = []
        for weights in (poor_drafter, TINY):
            engine.update_drafter(weights)
            results = engine.generate(PROMPTS, PARAMS)
            assert bits(results) == old
            rejected.append(sum(result.rejected_drafts for result in results))
        assert rejected[0] == sum(result.rejected_drafts for result in poor) > 4 * rejected[1]
        for other in (FIXTURES / "qwen2", load_model(FIXTURES / "qwen2"), {}):
            with pytest.raises(InputError):
                engine.update_drafter(other)
        assert (engine.weight_version, engine.stats().compile_seconds) == ("0", steps)
