"""What fits on a device, for full-size models with abstract weights."""

import json
import re
import types

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice

import pallas_kernels
from specjax import Drafter, Engine, EngineOptions, InputError, load_model
from specjax.cache.kv_cache import KVCache
from specjax.cli import main
from specjax.loading.drafters.build import build_drafter
from specjax.loading.families.config import read_config
from specjax.loading.formats import tensors
from specjax.loading.hub import locate
from specjax.parallel import device_memory
from specjax.parallel.sharding import mesh_of
from specjax.runner.memory.dry_run import dry_run, fitting_footprint
from tests.support.engines import FIXTURES, copy_of
from tests.support.quantized import raw_tensors

FOUR_LAYERS = ["--json-model-override-args", '{"num_hidden_layers": 4}']


def test_a_dry_run_counts_the_bytes_that_loading_takes(tmp_path):
    settings = {"quantization": "nvfp4", "tp_size": 2, "ep_size": 2, "dtype": "bfloat16"}
    model = load_model(FIXTURES / "deepseek_v32", kernels="reference", **settings)
    drafter = build_drafter(EngineOptions(FIXTURES / "deepseek_v32"), model, None)
    arrays = {id(x): x for x in jax.tree.leaves((model, drafter))}.values()
    bare = copy_of("deepseek_v32", tmp_path)
    (bare / "model.safetensors").unlink()
    found = dry_run(EngineOptions(bare, **settings), 10**9)
    assert found.weights == sum(x.addressable_data(0).nbytes for x in arrays)
    assert found.token == 3 * (32 + 8 + 16) * 2  # Two layers and the head's; latent, RoPE, index.


def test_a_dry_run_prints_what_fits_or_what_would(capsys):
    line = ["serve", "--dry-run", "--model-path", "deepseek-r1", "--quantization", "fp8_w8a16"]
    line += [*FOUR_LAYERS, "--kv-cache-dtype", "fp8", "--speculative-algorithm", "NONE"]
    assert main([*line, "--tp", "8", "--device-memory", "80GiB"]) == 0
    rows = dict(re.findall(r"  (\w[\w ]+?)  +([\d.,]+)", capsys.readouterr().out))
    assert rows["Bytes a token"] == f"{4 * 576:,}"
    tokens = int(rows["Tokens that fit"].replace(",", ""))
    assert tokens * 4 * 576 / 1e9 == pytest.approx(float(rows["KV cache"]), abs=0.06)
    for flags, message in (
        (["--device-memory", "20"], r"needs 17\.\d GB of weights .* would fit with tp_size 2"),
        (["--device-memory", "lots"], "'lots' is not a size"),
        (["--device-memory", "80", "--max-total-tokens", "1"], "is less than one page"),
        ([], "device_memory: is needed"),
    ):
        assert main([*line, *flags]) == 2
        assert re.search(message, capsys.readouterr().err)


def test_a_model_that_is_too_large_is_refused_before_any_read(monkeypatch):
    monkeypatch.setattr(tensors, "_read", lambda *_: pytest.fail("a weight was read"))
    monkeypatch.setattr(device_memory, "_host_memory_left", lambda: 10**6)
    with pytest.raises(InputError, match=r"need 0\.6 MB on each of 2 .* have 0\.5 MB free"):
        load_model(FIXTURES / "deepseek_v3", dtype="float32", tp_size=2)


def test_a_dry_run_for_named_kernels_takes_a_draft_model():
    tiny = str(FIXTURES / "qwen3")
    alone, both = (
        dry_run(EngineOptions(tiny, kernels="hopper", speculative_draft_model_path=x), 2**36)
        for x in (None, tiny)
    )
    assert both.weights == 2 * alone.weights


def test_a_dry_run_follows_the_kernels_and_advises_smaller_steps():
    options = {"json_model_override_args": {"num_hidden_layers": 4}, "tp_size": 8}
    options |= {"max_running_requests": 512, "chunked_prefill_size": 8192}

    def sized(memory, **more):
        return dry_run(EngineOptions("deepseek-r1", **options | more), memory * 10**9)

    assert sized(200, kernels="tpu").workspace > sized(200).workspace
    with pytest.raises(InputError, match="would fit") as refusal:
        sized(20)
    advised = re.findall(r"(max_running_requests|chunked_prefill_size) (\d+)", str(refusal.value))
    assert sized(20, **{name: int(size) for name, size in advised}).tokens > 0


@pytest.mark.parametrize(
    ("options", "memory", "message"),
    [
        ({"tp_size": 3}, 10**10, "attention heads don't divide among 3"),
        ({"tp_size": 3, "quantization": "int4"}, 10**10, "sizes work: 1, 2, 4$"),  # 8 cuts a block.
        ({}, 10**5, "needs .* of weights"),
        ({"max_running_requests": 512}, 1_500_000, "needs .* of weights"),  # Those alone fit.
    ],
)
def test_an_engine_is_refused_before_its_weights_are_downloaded(
    options, memory, message, monkeypatch
):
    def download(_, revision, allow_patterns):
        assert not any(pattern.endswith(".safetensors") for pattern in allow_patterns)
        return FIXTURES / "deepseek_v3"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr(device_memory, "_host_memory_left", lambda: memory)
    with pytest.raises(InputError, match=message):
        Engine("someone/tiny", dtype="float32", **options)


@pytest.mark.parametrize(
    ("name", "platform"), [("hopper", "gpu"), ("triton", "gpu"), ("tpu", "tpu"), ("cpu", "cpu")]
)
def test_weights_are_sized_as_each_back_end_packs_them(name, platform):
    kernels, folder = getattr(pallas_kernels, name)(), locate("deepseek-v3.2", weights=False)
    for scheme in ("fp8", "nvfp4", "int4"):
        options = EngineOptions(
            folder, quantization=scheme, tp_size=8, json_model_override_args=FOUR_LAYERS[1]
        )
        found = fitting_footprint(options, folder, 10**11, kernels, AbstractDevice("", 1, platform))
        assert found.weights == pytest.approx(dry_run(options, 10**11).weights, rel=0.1)


def test_an_mtp_head_counts_only_if_it_is_listed_and_will_draft(tmp_path, monkeypatch):
    folder = copy_of("deepseek_v3", tmp_path)
    monkeypatch.setattr(device_memory, "_host_memory_left", lambda: 10**5)

    def needed(**options):
        with pytest.raises(InputError) as refusal:
            Engine(folder, dtype="float32", **options)
        return float(re.search(r"needs ([\d.]+) MB of weights", str(refusal.value))[1])

    unlisted, names = needed(), dict.fromkeys(raw_tensors(folder), "model.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    assert needed() > unlisted == needed(drafter=Drafter()) == needed(speculative_algorithm="NGRAM")


def test_a_dry_run_shares_out_kv_heads_and_respects_a_limit():
    options = {"tp_size": 2, "json_model_override_args": {"num_hidden_layers": 1}}
    found = dry_run(EngineOptions("qwen3-8b", max_total_tokens=4100, **options), 80 * 10**9)
    assert (found.token, found.tokens) == (2 * 4 * 128 * 2, 4096)


def test_sizing_goes_by_the_checkpoints_own_blocks(tmp_path):
    def sized(settings):
        config = json.loads((locate("qwen3-30b-a3b", weights=False) / "config.json").read_text())
        config |= {"num_hidden_layers": 1, "quantization_config": settings}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return dry_run(EngineOptions(tmp_path, tp_size=8), 80 * 10**9)

    assert sized({"quant_method": "fp8"}).tokens > 0  # A scale for each row, or for each tensor.
    with pytest.raises(InputError, match="cuts a quantization block of 128"):
        sized({"quant_method": "awq", "group_size": 128})


def test_a_pool_is_made_on_its_own_devices():
    config, second = read_config(FIXTURES / "qwen3", {}, None), jax.devices()[1]
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        (pool,) = KVCache.empty(config.caches, 2, 8, jnp.float32, mesh_of([second])).arrays[0]
    assert pool.devices() == {second}


def test_an_allocator_without_a_pool_does_not_count_as_a_full_device():
    """JAX's `cuda_async` reports a limit of 0 unless it preallocates."""
    stats = {"bytes_limit": 0, "bytes_in_use": 2**30}
    device = types.SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
    assert device_memory.free_bytes(device, None) > 0
