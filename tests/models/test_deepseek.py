"""MLA, the indexer, MoE and the MTP head. test_models.py has their logits."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import (
    EngineOptions,
    InputError,
    SamplingParams,
    init_cache,
    load_model,
    load_tokenizer,
    prefill,
    propose,
)
from specjax.drafters import learned, search
from specjax.eval.roofline import step_bytes
from specjax.layers import moe
from specjax.loading.convert import convert
from specjax.loading.drafters.build import build_drafter
from specjax.loading.families.config import read_config
from specjax.loading.hub import locate
from specjax.text import chat_template
from tests.support.deepseek import published
from tests.support.engines import (
    FIXTURES,
    assert_same_output,
    copy_of,
    fill_pools_with_nan,
    random_prompt,
    tiny_engine,
)
from tests.support.quantized import assert_same_weights
from tests.support.scripted import PERFECT, RANDOM, ScriptedDrafter, load_scripts
from tests.support.tool_samples import TOOLS

V3, V32 = FIXTURES / "deepseek_v3", FIXTURES / "deepseek_v32"
CONFIGS = FIXTURES.parents[2] / "shared/data/configs"
forward = jax.jit(lambda model, tokens: model(tokens))


def recorded(name):
    expected = np.load(FIXTURES / f"{name}.npz")
    return expected, np.concatenate([expected["prompt"], expected["greedy"]])


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v32", "glm5"])
def test_the_mtp_head_matches_transformers(name, monkeypatch):
    expected, tokens = recorded(name)
    model, seen = load_model(FIXTURES / name, dtype="float32"), []
    chain = {"speculative_eagle_topk": 1, "speculative_num_steps": 3}
    options = EngineOptions(FIXTURES / name, speculative_algorithm="EAGLE", **chain)
    drafter, roots = build_drafter(options, model, None), expected["mtp_roots"]
    cache = init_cache(model, drafter, batch_size=len(roots), context_length=128)
    # Past the prompt the recorded tokens are greedy. Within it, the root must be forced.
    each = [SamplingParams(temperature=0, logit_bias={int(tokens[at]): 100}) for at in roots]
    cache, _ = prefill(model, drafter, cache, [tokens[:at] for at in roots], each)

    def watch(logits, k):
        seen.append(logits[:, 0])
        return search.likeliest(logits, k)

    monkeypatch.setattr(learned, "likeliest", watch)
    _, logits = jax.jit(lambda *x: (propose.__wrapped__(*x), jnp.stack(seen, 1)))(drafter, cache)
    np.testing.assert_allclose(logits, expected["mtp_logits"], atol=3e-4)


def test_the_comparison_with_transformers_sees_the_indexer():
    (expected, tokens), dense = recorded("deepseek_v32"), {"index_topk": 128}
    model = load_model(V32, dtype="float32", json_model_override_args=dense)
    gaps = np.abs(forward(model, tokens[None])[0, :, expected["columns"]].T - expected["logits"])
    assert gaps[:24].max() < 3e-4
    assert gaps[24:].max() > 0.1


def test_trees_select_and_commit_as_plain_decoding_does():
    """Contexts cross index_topk, among rejected siblings and with NaN in every unwritten slot."""
    prompts = [random_prompt(n, n) for n in (3, 20, 23, 50)]
    params = [
        SamplingParams(max_new_tokens=30, temperature=i % 2, seed=i, logprobs=True, ignore_eos=True)
        for i in range(4)
    ]
    options = {"kv_cache_dtype": "fp8_e4m3", "max_running_requests": 1}
    with tiny_engine(V32, speculative_algorithm="NONE", **options) as plain:
        expected = plain.generate(prompts, params)
        with plain.sibling(drafter=ScriptedDrafter(8, 4), page_size=5) as engine:
            manners = PERFECT, RANDOM, RANDOM, PERFECT
            load_scripts(engine, {i: (expected[i].token_ids, x) for i, x in enumerate(manners)})
            fill_pools_with_nan(engine)
            results = engine.generate(prompts, params)
    assert_same_output(engine, results, expected)
    assert min(result.accept_length for result in results) > 1.2


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        pytest.param("deepseek_v32", "fp8", marks=pytest.mark.slow),
        ("deepseek_v3", "nvfp4"),
        pytest.param("glm5", "fp8", marks=pytest.mark.slow),
    ],
)
def test_published_layouts_stay_quantized_and_mean_what_they_should(name, scheme, tmp_path):
    tokens, folder = recorded(name)[1][None, :32], published(name, scheme, tmp_path)
    plain = load_model(published(name, scheme, tmp_path / "plain", unpacked=True), dtype="float32")
    model = load_model(folder, dtype="float32")
    layer = model.layers[1]
    assert layer.mlp.downs.get_value().codes.dtype == layer.attention.out.get_value().codes.dtype
    assert isinstance(layer.mlp.router.get_value(), jax.Array)
    np.testing.assert_allclose(forward(model, tokens), forward(plain, tokens), atol=1e-4)
    head = build_drafter(EngineOptions(folder, speculative_eagle_topk=1), model, None).model
    assert isinstance(head.layers[0].mlp.gates.get_value(), jax.Array) == (scheme == "nvfp4")


@pytest.mark.slow
def test_converting_quantizes_what_loading_would_and_keeps_the_head(tmp_path):
    convert(V32, tmp_path / "out", quantization="int4")
    model = load_model(tmp_path / "out")
    assert_same_weights(model, load_model(V32, quantization="int4"))
    assert isinstance(model.layers[0].attention.indexer.head_weights.get_value(), jax.Array)
    assert build_drafter(EngineOptions(tmp_path / "out"), model, None).feature_layers == (2,)


@pytest.mark.parametrize(
    ("shape", "source"),
    [
        ("deepseek-r1", "deepseek-ai--DeepSeek-R1"),
        ("deepseek-v3.2", "deepseek-ai--DeepSeek-V3.2"),
        ("qwen3-30b-a3b", "Qwen--Qwen3-30B-A3B"),
    ],
)
def test_built_in_shapes_equal_the_published_configs(shape, source):
    ours = read_config(locate(shape, weights=False), {}, None)
    assert not ours.has_mla or ours.mixers[0].scale == pytest.approx(0.13523378)
    if not CONFIGS.is_dir():
        pytest.skip("the published configs are not part of the repository")
    assert ours == dataclasses.replace(read_config(CONFIGS / source, {}, None), eos_token_ids=())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scoring_func": "softmax"}, "scoring_func: .*softmax"),
        ({"n_group": 3}, "n_group: 3 doesn't divide 8 experts"),
        ({"num_experts_per_tok": 5}, "num_experts_per_tok: .* 4"),
        ({"index_topk": None}, "index_topk: is missing"),
        ({"n_routed_experts": 10}, r"missing tensors: .*experts\.8\.down_proj"),
        ({"num_nextn_predict_layers": 0}, r"unused tensors: model\.layers\.2\."),
        ({"v_head_dim": 8}, r"kv_b_proj.weight: has shape \(192, 32\)"),
    ],
)
def test_a_config_that_disagrees_is_named(change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_model(copy_of("deepseek_v32", tmp_path, **change))


def test_experts_may_be_counted_by_either_name(tmp_path):
    settings = json.loads((FIXTURES / "qwen3_moe/config.json").read_text())
    older = copy_of(
        "qwen3_moe", tmp_path, num_experts=settings["num_local_experts"], num_local_experts=None
    )
    assert read_config(older, {}, None) == read_config(FIXTURES / "qwen3_moe", {}, None)


def test_the_built_in_chat_encoding_matches_deepseeks_own():
    """The texts are what DeepSeek's `encode_messages` gives; see make_v32_chats.py."""
    template = load_tokenizer(V32).chat_template
    for case in json.loads((FIXTURES / "v32_chats.json").read_text()):
        variables = {"thinking": True} if case["thinking"] else {}
        variables["tools"] = TOOLS if case["tools"] else None
        assert chat_template.render(template, case["messages"], variables) == case["text"]


def test_the_floor_counts_only_routed_experts_and_selected_keys():
    model = load_model(V32, dtype="float32")
    expert, latent, index = 3 * 128 * 32 * 4, 2 * 40 * 4, 2 * 16 * 4
    assert step_bytes(model, 0, 1000) - step_bytes(model, 0) == (8 - 3) * expert
    assert step_bytes(model, 100) - step_bytes(model, 0) == 24 * latent + 100 * index


def test_random_weights_spread_a_requests_tokens_over_the_experts(monkeypatch):
    sizes = {"num_hidden_layers": 8, "hidden_size": 128, "moe_intermediate_size": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1}
    sizes |= {"vocab_size": 4096, "eos_token_id": 1}
    model = load_model("qwen3-30b-a3b", load_format="dummy", json_model_override_args=sizes)
    routes, route = [], moe.MoE._route
    monkeypatch.setattr(moe.MoE, "_route", lambda *x: routes.append(route(*x)) or routes[-1])

    @jax.jit
    def last_choices(model, tokens):
        model.forward(tokens)
        return routes[-1][0]

    chosen = last_choices(model, np.random.default_rng(0).integers(2, 4096, (1, 256)))
    assert len(np.unique(chosen[-32:])) > 85  # Even odds would reach 112 of the 128.
