"""Gemma 4's configs and published forms. tests/models/test_families.py compares its logits."""

import json
import shutil

import numpy as np
import pytest

from pallas_kernels import Quantized
from specjax import EngineOptions, InputError, load_model
from specjax.loading.families.config import read_config
from specjax.runner.memory.dry_run import abstract_models
from tests.support.engines import FIXTURES

PUBLISHED = FIXTURES.parents[2] / "shared/data/configs/newer"
DENSE = FIXTURES / "gemma4"
FULL = {"head_dim": 16, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size_per_layer_input": 8}, "^hidden_size_per_layer_input: .*per-layer inputs"),
        ({"num_kv_shared_layers": 2}, "^num_kv_shared_layers: .*share"),
        ({"use_bidirectional_attention": "all"}, "^use_bidirectional_attention: "),
        ({"hidden_activation": "relu"}, "^hidden_activation: "),
        ({"attn_logit_softcapping": 50}, "^attn_logit_softcapping: "),
        ({"final_logit_softcapping": -1}, "^final_logit_softcapping: "),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "^per_layer_config.skip: "),
        ({"per_layer_config": [FULL]}, "^per_layer_config: "),
        ({"rope_parameters": {"rope_theta": 10.0}}, "^rope_parameters: has no entry"),
    ],
)
def test_what_is_not_built_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        read_config(DENSE, changes, None)


@pytest.mark.parametrize(
    "changes",
    [
        {"per_layer_config": {"01": FULL, "03": FULL}, "global_head_dim": None},
        {"layer_types": ["sliding_attention", "full_attention", *2 * ["sliding_attention"]]},
    ],
    ids=["by layer", "the last layer is always full"],
)
def test_another_spelling_gives_the_same_model(changes):
    assert read_config(DENSE, changes, None) == read_config(DENSE, {}, None)


def test_a_layer_types_yarn_is_truncated_whatever_it_says_as_in_transformers():
    yarn = {"rope_type": "yarn", "factor": 4, "truncate": False}
    ropes = {"sliding_attention": yarn, "full_attention": yarn}
    config = read_config(DENSE, {"rope_parameters": ropes}, None)
    assert [mixer.rope.truncate for mixer in config.mixers] == [True, True]


def test_values_come_from_the_keys_only_where_the_config_says_so():
    overrides = {"attention_k_eq_v": False, "per_layer_config": {"1": FULL, "3": FULL}}
    with pytest.raises(InputError, match=r"missing tensors: model.layers.1.self_attn.v_proj"):
        load_model(DENSE, json_model_override_args=overrides)


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the configs are not beside this checkout")
@pytest.mark.parametrize(
    ("name", "kv_heads", "experts"),
    [("nvidia--Gemma-4-31B-IT-NVFP4", [16, 4], []), ("google--gemma-4-26B-A4B", [8, 2], [128])],
)
def test_a_published_config_makes_its_model(name, kv_heads, experts, tmp_path):
    shutil.copy(PUBLISHED / f"{name}.json", tmp_path / "config.json")
    options = EngineOptions(tmp_path, json_model_override_args={"num_hidden_layers": 6}, tp_size=2)
    model, _ = abstract_models(options, tmp_path)
    config = model.config
    assert [x.kv_heads for x in config.mixers] == kv_heads
    assert [(x.head_dim, x.window) for x in config.mixers] == [(256, 1024), (512, None)]
    assert [moe.count for moe in config.moes] == experts
    assert np.count_nonzero(config.mixers[1].rope.frequencies(512)) == 64
    assert (config.logit_cap, config.tied_embeddings) == (30, True)
    layer = model.layers[5]
    quantized = [isinstance(x.get_value(), Quantized) for x in (layer.attention.qkv, layer.mlp.up)]
    assert quantized == [
        False,
        "quantization_config" in json.loads((tmp_path / "config.json").read_text()),
    ]
