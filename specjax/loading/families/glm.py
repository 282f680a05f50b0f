"""GLM-5 to 5.2: DeepSeek V3.2, in which a layer may use the selection of the indexer before it."""

import dataclasses

from specjax.errors import InputError
from specjax.loading.families import deepseek
from specjax.loading.families.family import Family
from specjax.loading.families.settings import Settings
from specjax.models.config import ModelConfig

_KINDS = {"F": "full", "S": "shared"}


def _indexer_types(settings: Settings) -> list[str]:
    """A config lists them, spells them as in "FSSF", or gives their period."""
    step = max(settings.size("index_topk_freq", 1, low=0), 1)
    offset = settings.size("index_skip_topk_offset", 2, low=0)
    usual = ["shared" if max(i - offset + 1, 0) % step else "full" for i in range(settings.layers)]
    key = "indexer_types"
    if key not in settings.raw and "index_topk_pattern" in settings.raw:
        key = "index_topk_pattern"
        if isinstance(pattern := settings.raw[key], str):
            usual = [_KINDS.get(letter, letter) for letter in pattern]
            settings = dataclasses.replace(settings, raw={**settings.raw, key: usual})
    kinds = settings.each_layer(key, [*_KINDS.values()], usual)
    if kinds[0] == "shared":
        raise InputError(key, "the first layer has no indexer before it to share")
    return kinds


def _read(settings: Settings) -> ModelConfig:
    full = deepseek.read_mla(settings, sparse=True)
    assert full.indexer
    shared = dataclasses.replace(full, indexer=dataclasses.replace(full.indexer, shared=True))
    mixers = [shared if kind == "shared" else full for kind in _indexer_types(settings)]
    return deepseek.with_experts(settings, mixers)


FAMILY = Family(
    name="glm_moe_dsa",
    architectures=("GlmMoeDsaForCausalLM",),
    read=_read,
    defaults={
        "first_k_dense_replace": 3,
        "indexer_rope_interleave": True,
        "max_position_embeddings": 202752,
        "n_group": 1,
        "n_shared_experts": 1,
        "rms_norm_eps": 1e-5,
        "routed_scaling_factor": 2.5,
        "topk_group": 1,
    },
    reads=("indexer_types", "index_topk_freq", "index_topk_pattern"),
    mtp=deepseek.MTP,
)
