"""Reads a learned drafter's config, in each published layout, and checks it against the target."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from specjax.drafters import MAX_NODES
from specjax.errors import InputError, check_choice, check_int
from specjax.loading.config import parse_config
from specjax.loading.drafter_names import MIMO_PREFIX
from specjax.loading.layer_configs import Settings
from specjax.models.block import BlockConfig
from specjax.models.config import ModelConfig
from specjax.models.shifted import ShiftedConfig

FIELD = "speculative_draft_model_path"

_ARCHITECTURES = {
    "LlamaForCausalLMEagle3": "EAGLE3",
    "Eagle3LlamaForCausalLM": "EAGLE3",
    "Qwen3Eagle3Model": "EAGLE3",
    "DeepseekV3ForCausalLMNextN": "NEXTN",
    "DFlashDraftModel": "DFLASH",
    "DSparkDraftModel": "DSPARK",
    "Qwen3DSparkModel": "DSPARK",
}
# The overrides of the target's config that apply to its drafter as well.
_OVERRIDES = ("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings")
# Variants that would load without a complaint, and then draft badly.
_NOT_BUILT = {"input_embedding_scale": 1, "output_multiplier": 1, "final_logit_softcapping": 0}


def _section(raw: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := raw.get(key) or {}, dict):
        raise InputError(key, f"must be an object, not {section!r}")
    return section


def flat_settings(raw: Mapping[str, Any]) -> dict[str, Any]:
    """A drafter's config.json, without its nesting and its nulls."""
    layers = _section(raw, "transformer_layer_config")
    parts = layers, raw, _section(raw, "eagle_config"), _section(raw, "dflash_config")
    flat = {key: value for part in parts for key, value in part.items() if value is not None}
    return flat | {"model_type": layers.get("model_type", raw.get("model_type"))}


def _architecture(settings: Mapping[str, Any]) -> str:
    named = settings.get("architectures") or [""]
    return str(named[0] if isinstance(named, list) else named)


def named_kind(settings: Mapping[str, Any]) -> str | None:
    """The algorithm, if the config gives it away. Only their tensors tell EAGLE and MTP heads."""
    if "speculators_model_type" in settings:
        kinds = "EAGLE3", "DFLASH", "DSPARK"
        return check_choice("speculators_model_type", settings["speculators_model_type"], kinds)
    name = _architecture(settings)
    if name == "Qwen3DSparkModel" and not settings.get("markov_rank"):
        return "DFLASH"
    if name in _ARCHITECTURES:
        return _ARCHITECTURES[name]
    if name and not name.endswith("ForCausalLM"):
        known = ", ".join(_ARCHITECTURES)
        raise InputError(FIELD, f"the drafter type {name!r} is not supported; use {known}")
    return "EAGLE3" if "draft_vocab_size" in settings else None


def mtp_prefix(tensors: Collection[str]) -> str | None:
    """How the names of the first MTP layer start, in MiMo's layout or DeepSeek's."""
    if f"{MIMO_PREFIX}input_proj.weight" in tensors:
        return MIMO_PREFIX
    found = (name.removesuffix("eh_proj.weight") for name in tensors if ".eh_proj.weight" in name)
    return min(found, key=lambda prefix: (len(prefix), prefix), default=None)


def mtp_config(body: ModelConfig, prefix: str, settings: Mapping[str, Any]) -> ShiftedConfig:
    """`body` is the config of the model that the head belongs to."""
    mimo, inputs = prefix == MIMO_PREFIX, ("after_norm", "before_norm")
    reads = check_choice("mtp_input", settings.get("mtp_input", inputs[mimo]), inputs)
    experts = body.experts and dataclasses.replace(body.experts, dense_layers=())
    return ShiftedConfig(
        kind="mtp",
        body=dataclasses.replace(body, layers=1, fp8_cache=False, experts=experts),
        taps=(body.layers,),
        target_width=body.width,
        state_first=mimo,
        blank_first_token=mimo,
        undo_target_norm=reads == "before_norm",
    )


@dataclasses.dataclass(frozen=True)
class DraftCheckpoint:
    folder: Path
    settings: Mapping[str, Any]  # As `flat_settings` gives them.
    tensors: Collection[str] | None  # Their names, or None if the weights are to be random.
    target: ModelConfig
    overrides: Mapping[str, Any]  # Those of the target.

    def config(self, kind: str) -> BlockConfig | ShiftedConfig:
        for key, neutral in _NOT_BUILT.items():
            if self.settings.get(key, neutral) != neutral:
                raise InputError(key, "this drafter setting is not supported")
        if "num_target_layers" in self.settings:
            self._check_fits("layers", self._read.size("num_target_layers"), self.target.layers)
        readers = {"EAGLE": self._eagle, "EAGLE3": self._eagle3, "NEXTN": self._mtp}
        return readers.get(kind, self._block)()

    @property
    def first_layer(self) -> str | None:
        """As in `published_names`."""
        names = self.tensors or ()
        midlayer = any(name.startswith("midlayer.") for name in names)
        return "midlayer." if midlayer else mtp_prefix(names)

    @property
    def _is_speculators(self) -> bool:
        return "speculators_model_type" in self.settings

    @property
    def _read(self) -> Settings:
        return Settings(self.settings, self.folder)

    def _check_fits(self, what: str, expected: int, found: int) -> None:
        if expected != found:
            problem = f"is for a target with {expected} {what}, and this one has {found}"
            raise InputError(FIELD, f"{self.folder} {problem}")

    def _body(self, family: str | None, **forced: Any) -> ModelConfig:
        settings = {**self.settings, "use_sliding_window": False, **forced}
        overrides = {key: self.overrides[key] for key in _OVERRIDES if key in self.overrides}
        if "rope_parameters" in settings and overrides:  # Or it would win over the older spelling.
            rope = dict(_section(settings, "rope_parameters"))
            settings |= {"rope_theta": rope.pop("rope_theta", settings.get("rope_theta"))}
            settings |= {"rope_scaling": rope, "rope_parameters": None}
        if "rope_parameters" in overrides:
            settings["rope_scaling"] = None
        body = parse_config(settings | overrides, self.folder, None, family)
        width = self._read.size("target_hidden_size", body.width)
        self._check_fits("hidden features", width, self.target.width)
        self._check_fits("tokens in its vocabulary", body.vocab_size, self.target.vocab_size)
        return dataclasses.replace(body, token_count=self.target.token_count)

    def _common(self, body: ModelConfig, taps: tuple[int, ...]) -> dict[str, Any]:
        """The fields of `DraftConfig`."""
        head_size = self._read.size("draft_vocab_size", body.vocab_size, high=body.vocab_size)
        reduced, narrower = head_size < body.vocab_size, body.width != self.target.width
        return {
            "body": body,
            "taps": taps,
            "target_width": self.target.width,
            "own_embedding": narrower or "embed_tokens.weight" in (self.tensors or ()),
            "own_head": narrower or reduced or "lm_head.weight" in (self.tensors or ()),
            "reduced_vocab": head_size if reduced else None,
        }

    def _taps(self, *keys: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """speculators numbers a feature by the layer that reads it, and others by its maker."""
        key = next((key for key in keys if key in self.settings), keys[0])
        layers, shift = self.target.layers, not self._is_speculators
        ids = self.settings.get(key)
        if ids is None and default and all(0 <= tap < layers for tap in default):
            return default
        if not isinstance(ids, list) or not ids:
            raise InputError(key, f"must list some of the target's layers, not {ids!r}")
        for layer in ids:
            if check_int(key, layer, -shift) >= layers:
                problem = f"reads layer {layer}, and this target has only {layers} layers"
                raise InputError(FIELD, f"{self.folder} {problem}")
        return tuple(layer + shift for layer in ids)

    def _eagle(self) -> ShiftedConfig:
        # Its own code takes every config for a Llama's, and has a switch for the biases.
        qwen2 = self.settings["model_type"] == "qwen2"
        body = dataclasses.replace(
            self._body("llama", attention_bias=False, target_hidden_size=None),
            qkv_bias=self._read.flag("qkv_bias", qwen2),
        )
        common = self._common(body, (self.target.layers,))
        return ShiftedConfig(kind="eagle", fc_bias=self._read.flag("bias", True), **common)

    def _eagle3(self) -> ShiftedConfig:
        layers, deepspec = self.target.layers, _architecture(self.settings) == "Qwen3Eagle3Model"
        original = not (deepspec or self._is_speculators)
        if original:
            body = self._body("llama", attention_bias=False)
        else:
            body = self._body("llama" if self.settings["model_type"] == "llama" else "qwen3")
        keys = "eagle_aux_hidden_state_layer_ids", "target_layer_ids"
        taps = self._taps(*keys, default=(2, layers // 2, layers - 3))
        each, joined = self._read.flag("fc_norm"), self._read.flag("norm_before_fc")
        return ShiftedConfig(
            kind="eagle3",
            tap_norm="each" if each else "joined" if joined else "none",
            normed_residual=self._read.flag("norm_before_residual"),
            # One key has two meanings.
            final_norm=not original or self._read.flag("norm_output", True),
            normed_state=not original and self._read.flag("norm_output"),
            **self._common(body, taps),
        )

    def _mtp(self) -> ShiftedConfig:
        body = self._body(None)
        if body.layers > 1:  # A head that is published alone may count only its own layer.
            self._check_fits("layers", body.layers, self.target.layers)
        body = dataclasses.replace(body, layers=self.target.layers)
        return mtp_config(body, self.first_layer or MIMO_PREFIX, self.settings)

    def _block(self) -> BlockConfig:
        settings, body = self.settings, self._body("qwen3")
        dspark = "DSpark" in _architecture(settings) or named_kind(settings) == "DSPARK"
        check_choice("projector_type", settings.get("projector_type", "dspark"), ["dspark"])
        usual_heads = dspark and self._is_speculators
        if rank := self._read.size("markov_rank", 256 * usual_heads, low=0):
            head_type = settings.get("markov_head_type", "vanilla")
            check_choice("markov_head_type", head_type, ["vanilla"])
        trained = usual_heads or bool(settings.get("confidence_head_alpha"))
        confidence = self._read.flag("enable_confidence_head", trained)
        kinds = settings.get("layer_types", [])
        if not isinstance(kinds, list):
            raise InputError("layer_types", f"must be a list, not {kinds!r}")
        sliding = tuple(i for i, kind in enumerate(kinds) if kind == "sliding_attention")
        causal = () if self._read.flag("sliding_window_non_causal") else sliding
        if "is_causal" in settings:
            causal = tuple(range(body.layers)) if self._read.flag("is_causal") else ()
        anchor_predicts = self._read.flag("sample_from_anchor", dspark)
        return BlockConfig(
            block_size=self._read.size("block_size", low=2 - anchor_predicts, high=MAX_NODES),
            mask_token=self._read.size("mask_token_id", low=0, high=body.vocab_size - 1),
            anchor_predicts=anchor_predicts,
            causal_layers=causal,
            sliding_layers=sliding,
            window=self._read.size("sliding_window", body.max_positions) if sliding else 0,
            markov_rank=rank,
            confidence=confidence,
            confidence_reads_markov=rank > 0
            and self._read.flag("confidence_head_with_markov", usual_heads),
            **self._common(body, self._taps("target_layer_ids", "aux_hidden_state_layer_ids")),
        )
