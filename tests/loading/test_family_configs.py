"""What the families read from their configs. tests/models/test_families.py has their logits."""

import json
import re
import shutil

import pytest
from safetensors.numpy import save_file

from specjax import EngineOptions, InputError, load_model
from specjax.loading.families.config import read_config
from specjax.loading.families.registry import FAMILIES
from specjax.runner.memory.dry_run import abstract_models
from tests.models.test_families import assert_matches_transformers
from tests.support.engines import FIXTURES, copy_of
from tests.support.quantized import assert_same_weights, raw_tensors

PAGE = FIXTURES.parents[1] / "docs/families.md"
NEWER = FIXTURES.parents[2] / "shared/data/configs/newer"
REFUSED = (
    *("DeepseekV4ForCausalLM", "KimiK3ForConditionalGeneration", "NemotronHForCausalLM"),
    *("MiniMaxM2ForCausalLM", "MiniMaxM3ForCausalLM"),
)

needs_newer = pytest.mark.skipif(
    not NEWER.is_dir(), reason="the published configs are not beside this checkout"
)


def published(name, folder):
    shutil.copy(NEWER / f"{name}.json", folder / "config.json")
    return folder


def windows(config):
    return [spec.mixer.window for spec in config.layer_specs]


def shared(config):
    return "".join("FS"[spec.mixer.indexer.shared] for spec in config.layer_specs)


@needs_newer
@pytest.mark.parametrize("name", sorted(file.stem for file in NEWER.glob("*.json")))
def test_a_published_config_parses_or_is_refused_by_name(name, tmp_path):
    raw = json.loads((published(name, tmp_path) / "config.json").read_text())
    (architecture,) = raw["architectures"]
    if architecture in REFUSED or name.startswith("specforge"):  # Those are drafters.
        with pytest.raises(InputError, match=f"^architectures: '{architecture}' is not supported"):
            read_config(tmp_path, {}, None)
        return
    config, text = read_config(tmp_path, {}, None), raw.get("text_config", raw)
    sizes = text["num_hidden_layers"], text["hidden_size"], text["vocab_size"]
    assert (config.layers, config.width, config.vocab_size) == sizes
    assert config.eos_token_ids


@needs_newer
@pytest.mark.parametrize(
    ("name", "experts", "attention"),
    [
        ("zai-org--GLM-5.2-FP8", "fp8", "fp8"),
        ("moonshotai--Kimi-K2-Instruct", "fp8", "fp8"),
        ("moonshotai--Kimi-K2.5", "int4", None),
    ],
)
def test_a_published_quantized_shape_shards_over_eight_devices(name, experts, attention, tmp_path):
    few = {"num_hidden_layers": 4}
    options = EngineOptions(published(name, tmp_path), json_model_override_args=few, tp_size=8)
    layer = abstract_models(options, tmp_path)[0].layers[-1]
    kinds = [getattr(x.get_value(), "kind", None) for x in (layer.mlp.ups, layer.attention.out)]
    assert kinds == [experts, attention]


@pytest.mark.parametrize("architecture", REFUSED[:2])
def test_deepseek_v4_and_kimi_k3_are_refused_by_name(architecture):
    with pytest.raises(InputError, match=f"^architectures: '{architecture}' is not supported"):
        read_config(FIXTURES / "kimi_k25", {"architectures": [architecture]}, None)


def test_the_docs_list_every_architecture():
    page = PAGE.read_text()
    names = {name for family in FAMILIES.values() for name in family.architectures}
    assert {name for name in names if f"`{name}`" not in page} == set()


def test_the_docs_example_is_a_whole_family(tmp_path, monkeypatch):
    exec(re.search("```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1], example := {})
    monkeypatch.setitem(FAMILIES, "acme", example["FAMILY"])
    folder = copy_of("mistral", tmp_path, architectures=["AcmeForCausalLM"], model_type="acme")
    tensors = {name.replace("o_proj", "dense"): x for name, x in raw_tensors(folder).items()}
    save_file(tensors, folder / "model.safetensors")
    model = load_model(folder)
    assert windows(model.config) == [12, None]
    kinds = {"layer_types": ["sliding_attention", "full_attention"]}
    assert_same_weights(model, load_model(FIXTURES / "mistral", json_model_override_args=kinds))


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("mistral", {}, [12, 12]),
        ("mistral", {"sliding_window": None}, [None, None]),
        ("mistral", {"sliding_window": 256}, [None, None]),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, [None, 12]),
        ("qwen2_window", {"layer_types": None}, [None, 9]),
        ("qwen2_window", {"layer_types": None, "max_window_layers": 0}, [9, 9]),
        ("qwen2_window", {"layer_types": None, "use_sliding_window": False}, [None, None]),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 5}, [None, 5]),
        ("smollm3", {"sliding_window": 5}, [None, None]),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5}, [5, 5, 5]),
    ],
)
def test_windows_lie_where_transformers_puts_them(name, changes, expected):
    assert windows(read_config(FIXTURES / name, changes, None)) == expected


def test_a_qwen_with_a_window_matches_transformers():
    assert_matches_transformers(
        "qwen2_window", load_model(FIXTURES / "qwen2_window", dtype="float32")
    )


def test_a_mistral_that_names_no_window_has_the_usual_one(tmp_path):
    file = copy_of("mistral", tmp_path, max_position_embeddings=8192) / "config.json"
    file.write_text(file.read_text().replace('"sliding_window"', '"note"'))
    assert windows(read_config(file.parent, {}, None)) == [4096, 4096]


MINISTRAL3_ROPE = {"type": "yarn", "rope_theta": 1e6, "factor": 16, "llama_4_scaling_beta": 0.1}
MINISTRAL3_ROPE |= {"original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1}
GROUPED = {"n_group": 8, "topk_group": 4, "n_shared_experts": 1}


@pytest.mark.parametrize(
    ("name", "given", "usual"),
    [
        ("ministral3", {}, {"rope_scaling": MINISTRAL3_ROPE, "rope_theta": 1e6}),
        ("ministral3", {}, {"max_position_embeddings": 262144}),
        ("glm5", {"n_group": 2}, {"topk_group": 1}),
        ("deepseek_v32", {"n_routed_experts": 16}, GROUPED),
        ("kimi_k25", {"n_routed_experts": 16}, GROUPED),
    ],
)
def test_a_setting_that_is_left_out_means_what_it_does_in_transformers(name, given, usual):
    left_out = read_config(FIXTURES / name, given | dict.fromkeys(usual), None)
    assert left_out == read_config(FIXTURES / name, given | usual, None)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "FFFF"),
        ({"index_topk_pattern": "FSSF"}, "FSSF"),
        ({"index_topk_freq": 2}, "FFSF"),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 3}, "FFFS"),
    ],
)
def test_glm_may_give_its_shared_indexers_as_a_pattern_or_a_period(changes, expected):
    config = read_config(FIXTURES / "glm5", {"indexer_types": None} | changes, None)
    assert shared(config) == expected
    assert [bool(cache.index_width) for cache in config.caches] == [x == "F" for x in expected]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("glm5", {"indexer_types": ["shared"] * 4}, "^indexer_types: the first layer"),
        ("glm5", {"indexer_types": ["full"]}, "^indexer_types: .* each of 4 layers"),
        ("glm5", {"indexer_types": None, "index_topk_pattern": "FSXF"}, "^index_topk_pattern: 'X'"),
        ("deepseek_v32", {"indexer_types": ["full", "shared"]}, "^indexer_types: "),
        ("mistral", {"layer_types": ["chunked_attention"] * 2}, "^layer_types: 'chunked_att"),
        ("mistral", {"rope_scaling": {"llama_4_scaling_beta": 0.1}}, "^llama_4_scaling_beta: "),
        ("ministral3", {"text_config": {"model_type": "mistral4"}}, "^text_config.*'mistral4'"),
        ("ministral3", {"text_config": []}, "^text_config: must be an object"),
        ("ministral3", {"final_logit_softcapping": 30}, "^final_logit_softcapping: "),
        ("llama3", {"use_sliding_window": True}, "^use_sliding_window: "),
    ],
)
def test_what_a_family_does_not_read_is_named(name, changes, message):
    with pytest.raises(InputError, match=message):
        read_config(FIXTURES / name, changes, None)


def test_overrides_and_end_tokens_reach_a_nested_config(tmp_path):
    folder = copy_of("ministral3", tmp_path, eos_token_id=[5])
    flat = read_config(folder, {"num_hidden_layers": 1}, None)
    assert flat == read_config(folder, {"text_config": {"num_hidden_layers": 1}}, None)
    assert (flat.layers, flat.eos_token_ids) == (1, (1, 5))
