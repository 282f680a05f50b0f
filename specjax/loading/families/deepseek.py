"""DeepSeek V3 and R1, with latent attention, and V3.2, whose indexer makes that sparse."""

from collections.abc import Sequence

from specjax.errors import InputError, check_number, unsupported
from specjax.layers.mla import IndexerConfig, MLAConfig
from specjax.layers.moe import MoEConfig
from specjax.layers.rope import yarn_growth
from specjax.loading.families.family import Family, MtpLayout
from specjax.loading.families.layer_configs import model_config, read_dense, read_mtp_specs
from specjax.loading.families.rope_config import read_rope
from specjax.loading.families.settings import Settings
from specjax.models.config import LayerSpec, ModelConfig

MTP = MtpLayout(
    prefix="model.layers.{}.",
    names={
        "embedding_norm.scale": "enorm.weight",
        "state_norm.scale": "hnorm.weight",
        "fc": "eh_proj.weight",
        "norm.scale": "shared_head.norm.weight",
    },
)
_DEFAULTS = {"n_group": 8, "topk_group": 4, "n_shared_experts": 1, "use_sliding_window": False}


def _indexer(settings: Settings, rope_dim: int) -> IndexerConfig:
    return IndexerConfig(
        heads=settings.size("index_n_heads"),
        head_dim=settings.size("index_head_dim", low=rope_dim),
        top_k=settings.size("index_topk"),
        interleaved=settings.flag("indexer_rope_interleave"),
    )


def read_mla(settings: Settings, *, sparse: bool) -> MLAConfig:
    if settings.flag("attention_bias"):
        raise unsupported("attention_bias")
    rope = read_rope(settings)
    key_dim = settings.size("qk_nope_head_dim")
    rope_dim = settings.size("qk_rope_head_dim")
    if rope_dim % 2:
        raise InputError("qk_rope_head_dim", f"must be even, not {rope_dim}")
    strength = settings.raw.get("rope_scaling", {}).get("mscale_all_dim", 0)
    mscale = yarn_growth(rope.factor, check_number("mscale_all_dim", strength, 0, 1e6))
    has_rank = sparse or "q_lora_rank" in settings.raw
    return MLAConfig(
        heads=settings.size("num_attention_heads"),
        query_rank=settings.size("q_lora_rank") if has_rank else None,
        rank=settings.size("kv_lora_rank"),
        key_dim=key_dim,
        rope_dim=rope_dim,
        value_dim=settings.size("v_head_dim"),
        scale=mscale**2 * (key_dim + rope_dim) ** -0.5,
        rope=rope,
        interleaved=settings.flag("rope_interleave", True),
        indexer=_indexer(settings, rope_dim) if sparse else None,
    )


def _moe(settings: Settings) -> MoEConfig:
    settings.only("scoring_func", "sigmoid")
    settings.only("topk_method", "noaux_tc")
    count = settings.size("n_routed_experts")
    width = settings.size("moe_intermediate_size")
    if count % (groups := settings.size("n_group")):
        raise InputError("n_group", f"{groups} doesn't divide {count} experts")
    top_groups = settings.size("topk_group", high=groups)
    return MoEConfig(
        count=count,
        top=settings.size("num_experts_per_tok", high=count // groups * top_groups),
        width=width,
        shared_width=width * settings.size("n_shared_experts", low=0),
        sigmoid=True,
        groups=groups,
        top_groups=top_groups,
        normalized=settings.flag("norm_topk_prob", True),
        scale=settings.number("routed_scaling_factor"),
    )


def _has_experts(settings: Settings) -> list[bool]:
    """Whether each layer has experts."""
    if "mlp_layer_types" in settings.raw:
        kinds = settings.each_layer("mlp_layer_types", ("dense", "sparse"), ())
        return [kind == "sparse" for kind in kinds]
    first = settings.size("first_k_dense_replace", low=0)
    step = settings.size("moe_layer_freq", 1)
    return [i >= first and i % step == 0 for i in range(settings.layers)]


def with_experts(settings: Settings, mixers: Sequence[MLAConfig]) -> ModelConfig:
    """The model that has these mixers. Its MTP layers have the first one, and experts."""
    moe = _moe(settings)
    dense = read_dense(settings)
    pairs = zip(mixers, _has_experts(settings), strict=True)
    specs = [LayerSpec(mixer, moe if routed else dense) for mixer, routed in pairs]
    mtp_specs = read_mtp_specs(settings, LayerSpec(mixers[0], moe))
    return model_config(settings, specs, mtp_specs=mtp_specs)


def _read(settings: Settings, *, sparse: bool) -> ModelConfig:
    return with_experts(settings, [read_mla(settings, sparse=sparse)] * settings.layers)


V3 = Family(
    name="deepseek_v3",
    architectures=("DeepseekV3ForCausalLM",),
    read=lambda settings: _read(settings, sparse=False),
    defaults=_DEFAULTS,
    mtp=MTP,
)
V32 = Family(
    name="deepseek_v32",
    architectures=("DeepseekV32ForCausalLM",),
    read=lambda settings: _read(settings, sparse=True),
    defaults=_DEFAULTS,
    mtp=MTP,
)
