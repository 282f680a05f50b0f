"""Mistral's dense models: Llama with a window. In Ministral 3, queries grow with their position."""

import dataclasses

from specjax.errors import check_number, unsupported
from specjax.loading.families.family import Family
from specjax.loading.families.layer_configs import model_config, read_dense, read_gqa, with_windows
from specjax.loading.families.rope_config import read_rope
from specjax.loading.families.settings import Settings
from specjax.models.config import LayerSpec, ModelConfig

_WITH_VISION = "Mistral3ForConditionalGeneration"
_GROWTH = "llama_4_scaling_beta"
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _GROWTH: 0.1,
}


def _read(settings: Settings) -> ModelConfig:
    scaling = dict(settings.raw.get("rope_scaling", {}))
    growth = check_number(_GROWTH, scaling.pop(_GROWTH, 0), 0, 1e6)
    scaling.pop("max_position_embeddings", None)  # A copy that nothing reads.
    rope = read_rope(dataclasses.replace(settings, raw={**settings.raw, "rope_scaling": scaling}))
    if growth and not rope.original_positions:
        raise unsupported(_GROWTH, "it needs YaRN's original_max_position_embeddings")
    gqa = read_gqa(settings, rope, qkv_bias=False, out_bias=False, query_growth=growth)
    dense = read_dense(settings)
    mixers = with_windows(settings, [gqa] * settings.layers, [True] * settings.layers)
    return model_config(settings, [LayerSpec(mixer, dense) for mixer in mixers])


MISTRAL = Family(
    name="mistral",
    architectures=("MistralForCausalLM", "MinistralForCausalLM", _WITH_VISION),
    model_types=("ministral",),
    read=_read,
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    reads=("layer_types", "sliding_window"),
    spare=("*.activation_scale",),  # FP8 activations are scaled as they come.
)
MINISTRAL3 = dataclasses.replace(
    MISTRAL,
    name="ministral3",
    architectures=("Ministral3ForCausalLM", _WITH_VISION),
    model_types=(),
    defaults={
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_scaling": _YARN,
    },
)
