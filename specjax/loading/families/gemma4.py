"""Gemma 4: windowed and full layers with unlike heads, between sandwich norms.

The small models, which have per-layer inputs and layers that share a cache, are refused.
"""

import dataclasses

from pallas_kernels import GEGLU
from specjax.errors import InputError, check_choice, unsupported
from specjax.layers.attention import GQAConfig
from specjax.layers.mlp import DenseConfig
from specjax.layers.moe import MoEConfig
from specjax.layers.rope import Rope
from specjax.loading.families.family import Family
from specjax.loading.families.layer_configs import model_config, read_gqa
from specjax.loading.families.rope_config import read_partial_rope
from specjax.loading.families.settings import Settings, without_nulls
from specjax.loading.formats.fused_experts import split_gate_up
from specjax.loading.formats.lazy_tensor import Tensors
from specjax.models.config import LayerSpec, ModelConfig

_SLIDING, _FULL = "sliding_attention", "full_attention"
_PER_LAYER = "head_dim", "num_key_value_heads", "sliding_window"
_GRAIN = 64  # The MoE model's widths, 704 and 2112, are odd multiples of it.
_REFUSED = {
    "hidden_size_per_layer_input": "per-layer inputs",
    "num_kv_shared_layers": "layers that share their keys and values",
}


def _layer_settings(settings: Settings, layer: int, kind: str) -> Settings:
    """Newer configs list what differs in each layer. Older ones have keys for the full layers."""
    listed = settings.raw.get("per_layer_config")
    own: dict[str, object] = {}
    if listed is None and kind == _FULL:
        own["head_dim"] = settings.size("global_head_dim")
        if settings.flag("attention_k_eq_v") and "num_global_key_value_heads" in settings.raw:
            own["num_key_value_heads"] = settings.size("num_global_key_value_heads")
    elif listed is not None:
        if not isinstance(listed, dict) or not all(
            str(key).isdecimal() and isinstance(x, dict) for key, x in listed.items()
        ):
            raise InputError("per_layer_config", "must map layers' numbers to objects")
        own = without_nulls({int(key): x for key, x in listed.items()}.get(layer, {}))
        for key in sorted(own.keys() - _PER_LAYER):
            raise unsupported(f"per_layer_config.{key}")
    return dataclasses.replace(settings, raw={**settings.raw, **own})


def _rope(settings: Settings, kind: str) -> Rope:
    if kind not in settings.raw["rope_scaling"]:
        raise InputError("rope_parameters", f"has no entry for {kind}")
    rope, share = read_partial_rope(settings, kind)
    if rope.kind == "proportional":
        return dataclasses.replace(rope, turned_share=share)
    if share != 1 and rope.kind != "default":  # For that kind transformers ignores it.
        raise unsupported("partial_rotary_factor")
    return dataclasses.replace(rope, truncate=True)  # transformers ignores a layer type's.


def _attention(settings: Settings, kind: str) -> GQAConfig:
    return read_gqa(
        settings,
        _rope(settings, kind),
        scale=1.0,
        head_norm=True,
        value_norm=True,
        values_from_keys=kind == _FULL and settings.flag("attention_k_eq_v"),
        window=settings.size("sliding_window") if kind == _SLIDING else None,
    )


def _experts(settings: Settings) -> MoEConfig:
    count = settings.size("num_experts")
    return MoEConfig(
        count=count,
        top=settings.size("top_k_experts", high=count),
        width=settings.size("moe_intermediate_size", settings.raw.get("expert_intermediate_size")),
        grain=_GRAIN,
        activation=GEGLU,
        expert_scales=True,
        logit_scale=settings.size("hidden_size") ** -0.5,
    )


def _read(settings: Settings) -> ModelConfig:
    raw = settings.raw
    for key, what in _REFUSED.items():
        if raw.get(key) and key not in settings.nulls:
            raise InputError(key, f"Gemma 4 models with {what}, as E2B and E4B, are not supported")
    # With "vision", only an image's tokens see those after them.
    settings.only("use_bidirectional_attention", "vision")
    activation = raw.get("hidden_activation", "gelu_pytorch_tanh")
    check_choice("hidden_activation", activation, ("gelu_pytorch_tanh", "gelu_new"))
    usual = [_SLIDING if (i + 1) % 6 else _FULL for i in range(settings.layers)]
    kinds = settings.each_layer("layer_types", (_SLIDING, _FULL), usual)
    kinds[-1] = _FULL  # Whatever the config says, as in transformers.
    has_experts = settings.flag("enable_moe_block")
    specs = [
        LayerSpec(
            _attention(_layer_settings(settings, i, kind), kind),
            DenseConfig(settings.size("intermediate_size"), GEGLU, _GRAIN if has_experts else 1),
            sandwich_norms=True,
            scaled_output=True,
            side_experts=_experts(settings) if has_experts else None,
        )
        for i, kind in enumerate(kinds)
    ]
    cap = "final_logit_softcapping"
    return model_config(
        settings,
        specs,
        embedding_scale=settings.size("hidden_size") ** 0.5,
        logit_cap=settings.number(cap) if cap in raw else None,
    )


def _present(tensors: Tensors, config: ModelConfig) -> Tensors:
    found = dict(split_gate_up(tensors))
    for i, spec in enumerate(config.layer_specs):
        if isinstance(spec.mixer, GQAConfig) and spec.mixer.values_from_keys:
            for part in ("weight", "bias"):
                key, value = (f"model.layers.{i}.self_attn.{x}_proj.{part}" for x in "kv")
                if key in found:
                    found[value] = found[key]
    return found


FAMILY = Family(
    name="gemma4",
    architectures=("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
    model_types=("gemma4_text",),
    read=_read,
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "max_position_embeddings": 131072,
        "hidden_size_per_layer_input": 256,
        "tie_word_embeddings": True,
        "rope_scaling": {
            _SLIDING: {"rope_theta": 1e4},
            _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        },
    },
    reads=("layer_types", "sliding_window", "final_logit_softcapping", "hidden_act"),
    layer_names={
        "attention_out_norm": "post_attention_layernorm.weight",
        "mlp_norm.scale": "pre_feedforward_layernorm.weight",
        "mlp_out_norm": "post_feedforward_layernorm.weight",
        "output_scale": "layer_scalar",
        "side_experts.input_norm.scale": "pre_feedforward_layernorm_2.weight",
        "side_experts.router_norm.scale": "router.scale",
        "side_experts.moe.router": "router.proj.weight",
        "side_experts.moe.expert_scales": "router.per_expert_scale",
        "side_experts.moe.gates": "experts.{}.gate_proj.weight",
        "side_experts.moe.ups": "experts.{}.up_proj.weight",
        "side_experts.moe.downs": "experts.{}.down_proj.weight",
        "side_experts.out_norm": "post_feedforward_layernorm_2.weight",
        "side_experts.dense_norm.scale": "post_feedforward_layernorm_1.weight",
        "side_experts.sum_norm.scale": "post_feedforward_layernorm.weight",
    },
    present=_present,
)
# The 12B model, whose images and audio need no encoder. Its language model is the same.
UNIFIED = dataclasses.replace(
    FAMILY,
    name="gemma4_unified",
    architectures=("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"),
    model_types=("gemma4_unified_text",),
    defaults={
        **FAMILY.defaults,
        "sliding_window": 1024,
        "max_position_embeddings": 262144,
        "hidden_size_per_layer_input": 0,
    },
)
