"""Whatever form new weights come in, they load to the bits that their checkpoint would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pallas_kernels.backends import hopper
from specjax import EngineOptions, InputError, load_model
from specjax.loading import weights
from specjax.loading.drafters.update import with_new_head, with_weights
from specjax.loading.formats.tensors import _open_safetensors
from specjax.loading.update import Updates
from specjax.models.decoder import Decoder
from tests.support.drafting import TARGET, drafter_for, target
from tests.support.engines import FIXTURES, TINY
from tests.support.quantized import assert_same_weights
from tests.support.updates import tensors_in, trained

FP8_CACHE = {"kv_cache_dtype": "fp8_e4m3"}
SETUPS = [
    ("qwen2", {"quantization": "fp8", "tp_size": 4} | FP8_CACHE),
    ("deepseek_v32", {"tp_size": 2, "ep_size": 2} | FP8_CACHE),
    ("gpt_oss", {"quantization": "fp8"}),
    ("qwen3_5_moe", FP8_CACHE),
    ("gemma4", FP8_CACHE),
    ("qwen3", {"quantization": "int4", "kernels": hopper(interpret=True)}),
]


def loaded_like(model, source, quantization=None):
    empty = Decoder(model.config, model.dtype, model.kernels, model.mesh)
    update = Updates(model, EngineOptions("", quantization=quantization)).open(source)
    weights.load_into(empty, update.loaders)
    return empty


def scattered(array):
    """Over two devices that hold none of the model, along the last axis where that divides."""
    axes = [None] * array.ndim
    if array.ndim > 1 and array.shape[-1] % 2 == 0:
        axes[-1] = "fsdp"
    mesh = Mesh(np.array(jax.devices()[-2:]), ("fsdp",))
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))


@pytest.mark.parametrize(("name", "options"), SETUPS, ids=[name for name, _ in SETUPS])
def test_sharded_arrays_and_a_plain_model_load_as_their_folder_does(name, options):
    expected = load_model(FIXTURES / name, **options)
    arrays = {key: scattered(x) for key, x in tensors_in(FIXTURES / name).items()}
    for source in (arrays, load_model(FIXTURES / name, dtype="float32")):
        found = loaded_like(expected, source, options.get("quantization"))
        for array in jax.tree.leaves(source):
            array.delete()
        assert_same_weights(found, expected)
        assert jax.tree.map(jax.typeof, jax.tree.leaves(found)) == [
            jax.typeof(x) for x in jax.tree.leaves(expected)
        ]


def test_a_model_loses_the_padding_and_the_copied_heads_of_its_own_mesh():
    expected = load_model(folder := FIXTURES / "qwen2")
    source = load_model(folder, tp_size=4)
    assert source.layers[0].attention.qkv.shape != expected.layers[0].attention.qkv.shape
    assert source.embedding.shape != expected.embedding.shape
    assert_same_weights(loaded_like(expected, source), expected)


@pytest.mark.parametrize("name", ["qwen3_5", "deepseek_v3"])
def test_arrays_on_the_models_own_device_load_as_their_folder_does(name):
    expected = load_model(FIXTURES / name)
    arrays = jax.tree.map(jnp.asarray, tensors_in(FIXTURES / name))
    assert_same_weights(loaded_like(expected, arrays), expected)


def test_arrays_may_be_changed_or_donated_afterwards():
    expected = load_model(TINY)
    on_host = {name: x.astype(expected.dtype) for name, x in tensors_in(TINY).items()}
    on_device = jax.tree.map(jnp.array, on_host)
    model = load_model(TINY)
    found = [loaded_like(expected, source) for source in (on_host, on_device, model)]
    jax.block_until_ready(found)
    for array in on_host.values():
        array[...] = 0
    step = jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)
    jax.block_until_ready(step((on_device, model)))
    assert all(x.is_deleted() for x in jax.tree.leaves((on_device, model)))
    for copy in found:
        assert_same_weights(copy, expected)


def test_quantized_tensors_and_a_quantized_model_stay_as_they_are():
    expected = load_model(folder := FIXTURES / "quantized/block_fp8")
    stored = _open_safetensors(folder / "model.safetensors")
    arrays = {name: jnp.asarray(tensor.read()) for name, tensor in stored.items()}
    for source in (arrays, load_model(folder)):
        assert_same_weights(loaded_like(expected, source), expected)
    with pytest.raises(InputError, match="a quantized model needs the engine's"):
        loaded_like(expected, load_model(folder, dtype="float32"))


def test_a_models_own_cache_scales_are_kept():
    source = load_model(TINY, **FP8_CACHE)
    source.layers[1].attention.cache_scales[...] *= 4
    assert_same_weights(loaded_like(load_model(TINY, **FP8_CACHE), source), source)


def test_a_drafters_network_is_copied_and_still_borrows_from_the_target():
    drafter = drafter_for("specforge-eagle3", speculative_eagle_topk=1)
    network = jax.tree.map(lambda x: x * 2, drafter.model)
    new = with_weights(drafter, network, [target()])
    assert new.model.vocabulary.embedding is target().embedding
    assert_same_weights(new.model.layers, network.layers)
    assert jax.tree.structure(new) == jax.tree.structure(drafter)
    network.fc.set_value(network.fc[1:])
    with pytest.raises(InputError, match=r"fc: has shape"):
        with_weights(drafter, network, [target()])
    with pytest.raises(InputError, match="DFlashModel, which the engine's EagleDrafter doesn't"):
        with_weights(
            drafter, drafter_for("zlab-dflash", speculative_eagle_topk=1).model, [target()]
        )


def test_an_mtp_head_stays_if_the_trainer_has_dropped_it(tmp_path):
    drafter, model = drafter_for("mimo", speculative_eagle_topk=1), target()
    whole = tensors_in(trained(TARGET, tmp_path))
    headless = {name: x for name, x in whole.items() if "mtp" not in name}
    new, kept = (
        with_new_head(drafter, Updates(model, EngineOptions("")).open(x).tensors, model)
        for x in (whole, headless)
    )
    assert kept is drafter
    assert not np.array_equal(new.model.fc[...], drafter.model.fc[...])
