"""The promise's cases: each is a model, a drafter and a schedule. Add new ones to `MATRIX`."""

import dataclasses

import pytest

import pallas_kernels
from specjax.flags import DEFAULT_MODEL
from tests.exactness.record import FP8_CACHE, two_layers
from tests.support.drafting import DRAFTERS as STORED
from tests.support.engines import FIXTURES, TINY


@dataclasses.dataclass(frozen=True)
class Model:
    """Everything that the promise holds fixed, and the size of the workload to run on it."""

    options: dict
    requests: int = 10
    context: int = 72
    tokens: int = 40  # The most that a request generates.
    reference: str = "token by token"  # The schedule of the plain run that the cases must match.
    oracle: bool = False  # Whether `tests.support.oracle` computes this model.
    random_format: tuple = ()  # A kind, scales' type and group: each matrix is replaced by such.
    marks: tuple = (pytest.mark.slow,)


def _tiny(path, dtype, **options):
    return {"model_path": path, "dtype": dtype, "kernels": "cpu"} | options


def _mesh(path, tp_size, ep_size=1):
    options = _tiny(path, "float32", tp_size=tp_size, ep_size=ep_size)
    return Model(options, requests=4, tokens=32, reference="alone")


def _hopper(options, *marks, requests=10, context=1024, tokens=256, **more):
    marks = pytest.mark.gpu, *marks
    options = options | {"kernels": "hopper"}
    return Model(options, requests, context, tokens, "batch", marks=marks, **more)


def _smollm2(**options):
    return _hopper({"model_path": DEFAULT_MODEL} | options, pytest.mark.hub)


def _stored_as(*random_format, **options):
    return _hopper(two_layers("qwen3-8b", **options), random_format=random_format)


_AS_USERS_COMPILE = pytest.mark.slow, pytest.mark.optimized
_MIMO = STORED / "mimo"
_V32 = FIXTURES / "deepseek_v32"
_WHOLE = {"requests": 32, "context": 2560, "tokens": 640}
MODELS = {
    "qwen3": Model(_tiny(TINY, "float32"), requests=24, oracle=True, marks=()),
    "qwen3 reference": Model(_tiny(TINY, "float32", kernels="reference"), oracle=True),
    "mimo bf16": Model(_tiny(_MIMO, "bfloat16"), marks=_AS_USERS_COMPILE),
    "mimo f16": Model(_tiny(_MIMO, "float16"), marks=_AS_USERS_COMPILE),
    "v3.2 fp8": Model(_tiny(_V32, "bfloat16", quantization="fp8"), marks=_AS_USERS_COMPILE),
    "gemma4 bf16": Model(_tiny(FIXTURES / "gemma4", "bfloat16"), marks=_AS_USERS_COMPILE),
    "gemma4-moe": Model(_tiny(FIXTURES / "gemma4_moe", "float32"), marks=_AS_USERS_COMPILE),
    "recurrent": Model(_tiny(FIXTURES / "qwen3_5", "float32")),
    # A window pool must hold two rounds of long matches, and be smaller than the context.
    "windows": Model(_tiny(FIXTURES / "gpt_oss", "float32"), context=160),
    "gpt-oss mxfp4": Model(_tiny(FIXTURES / "gpt_oss_mxfp4", "bfloat16"), marks=_AS_USERS_COMPILE),
    "qwen3.5 bf16": Model(_tiny(FIXTURES / "qwen3_5", "bfloat16"), marks=_AS_USERS_COMPILE),
    "qwen3.5-moe tp4 ep2": _mesh(FIXTURES / "qwen3_5_moe", 4, 2),
    "glm5 bf16": Model(_tiny(FIXTURES / "glm5", "bfloat16"), marks=_AS_USERS_COMPILE),
    "kimi int4": Model(_tiny(FIXTURES / "kimi_k25", "bfloat16")),
    "ministral3": Model(_tiny(FIXTURES / "ministral3", "float32"), marks=_AS_USERS_COMPILE),
    "only windows": Model(_tiny(FIXTURES / "mistral", "float32"), context=160),
    "smollm3": Model(_tiny(FIXTURES / "smollm3", "bfloat16")),
    "mimo tp4": _mesh(_MIMO, 4),
    "qwen3-moe tp4 ep2": _mesh(FIXTURES / "qwen3_moe", 4, 2),
    "v3 tp8 ep8": _mesh(FIXTURES / "deepseek_v3", 8, 8),
    "v3.2 tp8": _mesh(_V32, 8),
    # With no prefix cache, the plain run uses only the first DP rank.
    "v3.2 dp8": Model(_tiny(_V32, "float32", tp_size=8, dp_size=8, enable_dp_attention=True), 12),
    "tiny bf16": _hopper(_tiny(TINY, "bfloat16"), requests=16, context=256, tokens=120),
    "tiny f16": _hopper(_tiny(TINY, "float16"), context=256, tokens=120),
    "qwen3-8b": _hopper({"model_path": "qwen3-8b", "load_format": "dummy"}, **_WHOLE),
    "smollm2": _hopper({"model_path": DEFAULT_MODEL}, pytest.mark.hub, **_WHOLE),
    "smollm2 fp8": _smollm2(quantization="fp8", **FP8_CACHE),
    "smollm2 nvfp4": _smollm2(quantization="nvfp4"),
    "smollm2 int4": _smollm2(quantization="int4"),
    # From here on they have two layers of the real widths.
    "wide bf16": _hopper(two_layers("qwen3-8b"), requests=32, context=2560),
    "wide block fp8": _stored_as("fp8", "float32", 128, True),  # With FP8 activations.
    "wide ue8m0": _stored_as("fp8", "float8_e8m0fnu", 128, **FP8_CACHE),
    "wide nvfp4": _stored_as("fp4", "float8_e4m3fn", 16, **FP8_CACHE),
    "wide mxfp4": _stored_as("fp4", "float8_e8m0fnu", 32),
    "wide gptq": _stored_as("int4", "float16", 128),
    "wide qwen3-moe": _hopper(two_layers("qwen3-30b-a3b")),
    "wide gpt-oss": _hopper(two_layers("gpt-oss-20b")),
    "wide qwen3.5": _hopper(two_layers("qwen3.5-27b")),
    "wide qwen3.5-moe": _hopper(two_layers("qwen3.5-35b-a3b")),
    "wide gemma4": _hopper(two_layers("gemma-4-31b"), context=2560),
    "wide r1": _hopper(two_layers("deepseek-r1", quantization="nvfp4", **FP8_CACHE)),
    "wide v3.2": _hopper(two_layers("deepseek-v3.2", quantization="fp8")),
}


def _on_triton(model):
    marks = pytest.mark.gpu("any"), *model.marks[1:]
    return dataclasses.replace(model, options=model.options | {"kernels": "triton"}, marks=marks)


def _interpreted(back_end, path, in_ci, **options):
    """Long enough for keys before Triton's tails, and for two of the TPU's blocks."""
    options = _tiny(path, "bfloat16", kernels=back_end(interpret=True), **options)
    marks = (pytest.mark.slow,) if in_ci else (pytest.mark.slow, pytest.mark.large)
    return Model(options, 4, 176, 32, "alone", marks=marks)


_ON_A_GPU = [name for name, model in MODELS.items() if model.options["kernels"] == "hopper"]
MODELS |= {f"{name} triton": _on_triton(MODELS[name]) for name in _ON_A_GPU}
_TO_INTERPRET = {
    "qwen3 int4": (TINY, {"quantization": "int4"}),
    "v3": (FIXTURES / "deepseek_v3", FP8_CACHE),
    "v3.2": (_V32, {"quantization": "fp8"}),
    "gpt-oss": (FIXTURES / "gpt_oss_mxfp4", {}),
    "qwen3.5": (FIXTURES / "qwen3_5", {}),
    "gemma4": (FIXTURES / "gemma4_moe", {}),
}
_INTERPRETED = {
    f"{name} {back_end.__name__} interpreted": _interpreted(back_end, path, path == TINY, **options)
    for back_end in (pallas_kernels.triton, pallas_kernels.tpu)
    for name, (path, options) in _TO_INTERPRET.items()
}
MODELS |= _INTERPRETED


@dataclasses.dataclass(frozen=True)
class Script:
    """Knows plain decoding's output, and by turns drafts it, misses it, or hides it in a tree."""

    nodes: int
    depth: int | None = None


def _learned(path=None, *shape):
    names = "speculative_num_steps", "speculative_eagle_topk", "speculative_num_draft_tokens"
    options = {"speculative_algorithm": "AUTO", "speculative_draft_model_path": path}
    return options | dict(zip(names, shape, strict=False))


DRAFTERS = {
    "none": {"speculative_algorithm": "NONE"},
    "script of 5": Script(5, 3),
    "script of 8": Script(8),
    "script of 128": Script(128, 21),
    "n-grams": {"speculative_algorithm": "NGRAM"},
    "its own": _learned(),  # The model's MTP head, or the drafter that is bundled for it.
    "mtp of 2": _learned(None, 1, 1, 2),
    "mtp tree": _learned(None, 2, 2, 5),
    "eagle chain": _learned(STORED / "safeai-eagle", 3, 1, 4),
    "eagle-3 tree": _learned(STORED / "safeai-eagle3", 2, 2, 6),
    "dspark": _learned(STORED / "deepspec-dspark"),
    "dspark tree": _learned(STORED / "deepspec-dspark", 2, 2, 6),
    "dflash2 tree": _learned(STORED / "zlab-dflash2", 3, 2, 6),
    "jetspec tree": _learned(STORED / "jetspec-head", 16, 2, 20),
    "assistant tree": _learned(STORED / "gemma4-assistant", 2, 2, 6),
    "itself": _learned(TINY, 3, 1, 4),
    "tiny qwen3 tree": _learned(TINY, 2, 2, 6),
    "smollm2-135m tree": _learned("HuggingFaceTB/SmolLM2-135M-Instruct", 3, 4, 13),
}


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Each pair holds a size for a CPU, and one for a Hopper GPU."""

    batch: tuple[int, int]
    chunk: tuple[int, int]
    page_size: tuple[int, int] = 16, 64
    crowded: bool = False  # The KV cache holds little more than one context, and callers abort.
    prefix_cache: bool = True
    overlap: bool = True
    repeats: int = 1  # The steps in a launch.
    forced: bool = False
    budget: bool = False  # Trees are cut to the rows of a bucket that is chosen at random.
    every_bucket: bool = False  # Otherwise there are at most three, to compile less.
    # Every other request has its own answer, edited, as a prediction. The rest are in the history.
    lookups: bool = False


SCHEDULES = {
    "token by token": Schedule((1, 1), (1, 1), prefix_cache=False),
    "alone": Schedule((1, 1), (5, 100), (8, 16)),
    "batch": Schedule((4, 32), (72, 1024), prefix_cache=False),
    "crowded": Schedule((4, 8), (7, 100), (4, 32), crowded=True),
    "crowded ranks": Schedule((12, 16), (24, 100), (4, 32), crowded=True),
    "in step": Schedule((2, 2), (3, 100), (8, 128), True, prefix_cache=False, overlap=False),
    "looping": Schedule((2, 2), (32, 256), (1, 8), crowded=True, repeats=3),
    "forced": Schedule((2, 8), (12, 100), (5, 16), crowded=True, forced=True),
    "budget": Schedule((3, 32), (10, 512), (4, 16), crowded=True, budget=True),
    "looping budget": Schedule((2, 8), (16, 128), (8, 64), repeats=3, budget=True),
    "every bucket": Schedule((4, 4), (8, 32), (4, 16), budget=True, every_bucket=True),
    "lookups": Schedule((3, 8), (64, 256), (4, 16), crowded=True, budget=True, lookups=True),
    "looping lookups": Schedule((2, 2), (64, 128), (8, 64), repeats=3, budget=True, lookups=True),
}

_AT_REAL_SIZE = [
    ("none", "alone"),
    ("script of 5", "alone"),
    ("script of 128", "in step"),
    ("script of 8", "batch"),
    ("script of 8", "budget"),
    ("n-grams", "crowded"),
    ("n-grams", "lookups"),
]
_IN_ANY_FORMAT = [("script of 8", "crowded")]
MATRIX = {
    "qwen3": [
        ("script of 8", "crowded"),
        ("script of 5", "in step"),
        ("script of 128", "looping"),
        ("script of 5", "forced"),
        ("script of 8", "every bucket"),
        ("script of 8", "looping budget"),
        ("n-grams", "looping lookups"),
    ],
    "qwen3 reference": [("script of 8", "crowded")],
    "mimo bf16": [("mtp of 2", "crowded"), ("dspark", "lookups"), ("jetspec tree", "batch")],
    "mimo f16": [("eagle chain", "crowded")],
    "v3.2 fp8": [("mtp tree", "crowded")],
    "gemma4 bf16": [("assistant tree", "crowded")],
    "gemma4-moe": [("script of 8", "crowded")],
    "recurrent": [("script of 8", "looping budget"), ("n-grams", "lookups")],
    "windows": [("script of 8", "budget"), ("script of 5", "looping"), ("n-grams", "lookups")],
    "gpt-oss mxfp4": [("script of 8", "crowded")],
    "qwen3.5 bf16": [("mtp tree", "crowded")],
    "qwen3.5-moe tp4 ep2": [("mtp of 2", "batch")],
    "glm5 bf16": [("mtp tree", "crowded")],
    "kimi int4": [("script of 8", "crowded")],
    "ministral3": [("script of 8", "crowded")],
    "only windows": [("script of 8", "crowded")],
    "smollm3": [("script of 8", "crowded")],
    "mimo tp4": [("eagle-3 tree", "batch"), ("dspark tree", "batch"), ("dflash2 tree", "batch")],
    "qwen3-moe tp4 ep2": [("tiny qwen3 tree", "batch")],
    "v3 tp8 ep8": [("mtp tree", "batch")],
    "v3.2 tp8": [("mtp tree", "batch")],
    "v3.2 dp8": [("mtp tree", "crowded ranks")],
    "tiny bf16": [("itself", "batch"), ("n-grams", "looping budget"), ("script of 5", "forced")],
    "tiny f16": [("itself", "batch")],
    "qwen3-8b": _AT_REAL_SIZE,
    "smollm2": [*_AT_REAL_SIZE, ("smollm2-135m tree", "alone"), ("its own", "looping lookups")],
    "smollm2 fp8": _IN_ANY_FORMAT,
    "smollm2 nvfp4": _IN_ANY_FORMAT,
    "smollm2 int4": _IN_ANY_FORMAT,
    "wide bf16": [
        ("script of 128", "looping"),
        ("script of 8", "budget"),
        ("script of 8", "every bucket"),
    ],
    "wide block fp8": _IN_ANY_FORMAT,
    "wide ue8m0": _IN_ANY_FORMAT,
    "wide nvfp4": _IN_ANY_FORMAT,
    "wide mxfp4": _IN_ANY_FORMAT,
    "wide gptq": _IN_ANY_FORMAT,
    "wide qwen3-moe": _IN_ANY_FORMAT,
    "wide gpt-oss": _IN_ANY_FORMAT,
    "wide qwen3.5": [("script of 8", "crowded"), ("script of 8", "looping budget")],
    "wide qwen3.5-moe": _IN_ANY_FORMAT,
    "wide gemma4": _IN_ANY_FORMAT,
    "wide r1": _IN_ANY_FORMAT,
    "wide v3.2": _IN_ANY_FORMAT,
}
MATRIX |= {f"{name} triton": MATRIX[name] for name in _ON_A_GPU}
MATRIX |= {name: [("script of 8", "batch")] for name in _INTERPRETED}
