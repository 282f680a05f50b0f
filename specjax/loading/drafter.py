"""Builds the drafter that the options ask for. No other code knows which kind it is."""

import dataclasses
import logging

from specjax.drafters import MAX_NODES, Drafter, NgramDrafter, StandaloneDrafter
from specjax.errors import InputError
from specjax.loading.model import build_model
from specjax.loading.options import EngineOptions
from specjax.loading.source import locate
from specjax.loading.tokenizer import Tokenizer, read_tokenizer
from specjax.models.decoder import Decoder

logger = logging.getLogger(__name__)

_DEEPEST_NGRAM = 16


def _ngram(options: EngineOptions, target: Decoder) -> Drafter:
    steps, matches = options.speculative_num_steps, options.speculative_eagle_topk or 8
    # A GPU verifies eight rows for the price of one. On a CPU each row costs.
    usual = 4 if target.device.platform == "cpu" else 8
    nodes = options.speculative_num_draft_tokens or (steps + 1 if steps else usual)
    steps = min(steps or (nodes if matches == 1 else _DEEPEST_NGRAM), nodes - 1)
    _check_fits(nodes, 1 + steps * matches, steps, matches)
    return NgramDrafter(nodes, steps, matches)


def _check_fits(nodes: int, most: int, steps: int, top_k: int) -> None:
    if nodes > most:
        problem = f"{steps} steps with top-k {top_k} make at most {most} nodes, not {nodes}"
        raise InputError("speculative_num_draft_tokens", problem)


def _standalone_shape(options: EngineOptions) -> tuple[int, int, int]:
    top_k, nodes = options.speculative_eagle_topk or 1, options.speculative_num_draft_tokens
    steps = options.speculative_num_steps or (nodes - 1 if nodes and top_k == 1 else 3)
    nodes = nodes or min(1 + steps * top_k, MAX_NODES)
    _check_fits(nodes, 1 + top_k + (steps - 1) * top_k**2, steps, top_k)
    steps = min(steps, nodes - 1)
    if (steps - 1) * top_k > MAX_NODES:
        problem = f"{steps} steps with top-k {top_k} would run more than {MAX_NODES} draft nodes"
        raise InputError("speculative_eagle_topk", problem)
    return steps, top_k, nodes


def _standalone(options: EngineOptions, target: Decoder, tokenizer: Tokenizer | None) -> Drafter:
    field = "speculative_draft_model_path"
    if options.speculative_draft_model_path is None:
        raise InputError(field, "STANDALONE needs a draft model")
    shape = _standalone_shape(options)
    folder = locate(
        options.speculative_draft_model_path, weights=options.load_format != "dummy", field=field
    )
    own = read_tokenizer(folder)
    if own and tokenizer and not _same_tokens(own, tokenizer):
        raise InputError(field, "the draft model has another tokenizer than the target")
    model = build_model(
        folder,
        tokenizer,
        dtype=target.dtype.name,
        load_format=options.load_format,
        kernels=options.kernels,
        page_size=options.page_size,
    )
    ours, theirs = model.config, target.config
    if not (own and tokenizer) and ours.vocab_size < theirs.token_count:
        raise InputError(
            field, f"has {ours.vocab_size} tokens, and the target {theirs.token_count}"
        )
    model.config = dataclasses.replace(ours, token_count=min(ours.token_count, theirs.token_count))
    return StandaloneDrafter(model, *shape)


def _same_tokens(a: Tokenizer, b: Tokenizer) -> bool:
    """Models of one family may differ by a few tokens added at the end."""
    smaller, larger = sorted((a.vocabulary, b.vocabulary), key=len)
    return smaller.items() <= larger.items() and len(smaller) >= 0.99 * len(larger)


def build_drafter(options: EngineOptions, target: Decoder, tokenizer: Tokenizer | None) -> Drafter:
    algorithm = options.speculative_algorithm
    if algorithm == "NONE":
        return Drafter()
    if algorithm == "STANDALONE" or (algorithm == "AUTO" and options.speculative_draft_model_path):
        drafter = _standalone(options, target, tokenizer)
    elif options.speculative_draft_model_path:
        raise InputError("speculative_draft_model_path", f"{algorithm} takes no draft model")
    else:
        drafter = _ngram(options, target)
    logger.info("Drafting with %s, %d nodes a round.", type(drafter).__name__, drafter.num_nodes)
    return drafter
