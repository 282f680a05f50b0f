"""The engine's options. They are defined here once, and are also the flags of every command."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import pallas_kernels
from specjax.drafters import MAX_NODES
from specjax.errors import InputError, check_bool, check_choice, check_int, check_number
from specjax.loading.mesh import check_shared_out
from specjax.loading.model import DEFAULT_PAGE_SIZE, DTYPES, KV_CACHE_DTYPES, LOAD_FORMATS
from specjax.loading.quantize import QUANTIZATIONS

ALGORITHMS = ("AUTO", "NONE", "NGRAM", "STANDALONE", "EAGLE", "EAGLE3", "NEXTN", "DFLASH", "DSPARK")
FORCE_SINGLE_TOKEN_VARIABLE = "TOKENSPEED_FORCE_SINGLE_TOKEN_VERIFY"


def _option(default: Any, kind: type, check: Callable[[str, Any], Any], text: str) -> Any:
    return dataclasses.field(default=default, metadata={"type": kind, "check": check, "help": text})


def _choice(choices: tuple[str, ...], text: str) -> Any:
    text = f"{text}: {', '.join(choices)}"
    return _option(choices[0], str, lambda field, x: check_choice(field, x, choices), text)


def _count(default: int | None, text: str, low: int = 1, high: int = 2**31 - 1) -> Any:
    return _option(default, int, lambda field, x: check_int(field, x, low, high), text)


def _switch(text: str) -> Any:
    return _option(False, bool, check_bool, text)


def _check_path(field: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(field, f"must be a folder or a Hugging Face id, not {value!r}")
    return os.fspath(value)


def _kernels() -> Any:
    def check(field: str, value: object) -> object:
        own = isinstance(value, pallas_kernels.Kernels)
        return value if own else check_choice(field, value, pallas_kernels.BACKENDS)

    return _option("auto", str, check, f"the kernels to use: {', '.join(pallas_kernels.BACKENDS)}")


def _check_text(field: str, value: object) -> str:
    if not isinstance(value, str):
        raise InputError(field, f"must be text, not {value!r}")
    return value


def _check_overrides(field: str, value: object) -> object:
    if not isinstance(value, str | Mapping):
        raise InputError(field, f"must be a JSON object, not {value!r}")
    return value


@dataclasses.dataclass(frozen=True)
class EngineOptions:
    """An option left as None follows the model and the device. docs/api.md gives the defaults."""

    model_path: str = _option(
        dataclasses.MISSING, str, _check_path, "a folder or a Hugging Face id"
    )
    tokenizer_path: str | None = _option(
        None, str, _check_path, "where the tokenizer is, if not with the model"
    )
    chat_template: str | None = _option(None, str, _check_path, "a Jinja file to use for chats")
    dtype: str = _choice(DTYPES, "the type of weights and activations")
    load_format: str = _choice(LOAD_FORMATS, "where weights come from (dummy is random)")
    json_model_override_args: str | Mapping[str, Any] | None = _option(
        None, str, _check_overrides, "a JSON object that overrides entries of config.json"
    )
    kernels: str = _kernels()  # In Python, a `Kernels` may stand in for a back end's name.
    context_length: int | None = _count(None, "the most tokens in a prompt and its output", 2)
    page_size: int = _count(DEFAULT_PAGE_SIZE, "tokens in a page of the KV cache")
    max_running_requests: int | None = _count(None, "the largest batch")
    max_total_tokens: int | None = _count(None, "the most tokens in the KV cache")
    mem_fraction_static: float | None = _option(
        None,
        float,
        lambda field, x: check_number(field, x, 0, 1, above=True),
        "the share of memory that the engine may fill",
    )
    chunked_prefill_size: int | None = _count(None, "the most prompt tokens in one step")
    max_prefill_tokens: int | None = _count(None, "a further cap on chunked_prefill_size")
    disable_radix_cache: bool = _switch("don't reuse the pages of earlier prompts")
    disable_overlap_schedule: bool = _switch("read each round before launching the next")
    num_continuous_decode_steps: int | None = _count(None, "rounds in one launch", 1, 16)
    speculative_algorithm: str = _choice(ALGORITHMS, "the drafter")
    speculative_draft_model_path: str | None = _option(None, str, _check_path, "the draft model")
    speculative_num_steps: int | None = _count(None, "the draft tree's depth", 1, MAX_NODES - 1)
    speculative_eagle_topk: int | None = _count(
        None, "its branching; 1 is a chain", 1, MAX_NODES - 1
    )
    speculative_num_draft_tokens: int | None = _count(
        None, "its nodes, with the root", 2, MAX_NODES
    )
    disable_adaptive_width: bool = _switch("verify the whole tree in every round")
    force_single_token_verify: bool = _switch("do a whole round's work, but commit one token")
    quantization: str | None = _option(
        None,
        str,
        lambda field, x: check_choice(field, x, QUANTIZATIONS),
        f"quantize the weights while loading: {', '.join(QUANTIZATIONS)}",
    )
    kv_cache_dtype: str = _choice(KV_CACHE_DTYPES, "the type of cached keys and values")
    tp_size: int = _count(1, "the devices that the model is spread over")
    ep_size: int = _count(1, "the groups of those devices that share out the experts")
    dp_size: int = _count(1, "replicas of the model, each on tp_size devices")
    nnodes: int = _count(1, "the hosts that the tp_size devices lie on")
    node_rank: int = _count(0, "this host's number; only 0 takes requests", 0)
    dist_init_addr: str | None = _option(None, str, _check_text, "node 0's host:port")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, field.metadata["check"](field.name, value))
        if os.environ.get(FORCE_SINGLE_TOKEN_VARIABLE, "").lower() in ("1", "true", "yes", "on"):
            object.__setattr__(self, "force_single_token_verify", True)
        check_int("node_rank", self.node_rank, 0, self.nnodes - 1)
        if self.nnodes > 1 and self.dp_size > 1:
            raise InputError(
                "dp_size", "must be 1 on several nodes; start a server for each replica"
            )
        check_shared_out(self.tp_size, self.nnodes)

    @property
    def model_settings(self) -> dict[str, Any]:
        """For `build_model`."""
        same = "dtype", "load_format", "kernels", "page_size", "quantization", "kv_cache_dtype"
        renamed = {
            "overrides": self.json_model_override_args,
            "memory_fraction": self.mem_fraction_static,
        }
        return {name: getattr(self, name) for name in same} | renamed

    @property
    def fixes_width(self) -> bool:
        shape = (
            self.speculative_num_steps,
            self.speculative_eagle_topk,
            self.speculative_num_draft_tokens,
        )
        return self.disable_adaptive_width or self.force_single_token_verify or any(shape)

    @staticmethod
    def from_keywords(**options: Any) -> "EngineOptions":
        known = {field.name for field in dataclasses.fields(EngineOptions)}
        for name in options.keys() - known:
            raise InputError(name, "is not an engine option")
        return EngineOptions(**options)
