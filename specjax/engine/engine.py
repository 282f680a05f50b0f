"""The public face of the engine."""

import asyncio
import dataclasses
import logging
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from pallas_kernels.attention.inputs import hopper_obstacle
from specjax.drafters import Drafter
from specjax.drafters.base import depth_limit, keeps_state
from specjax.engine.adaptive import Tuner
from specjax.engine.compiling import use_persistent_cache
from specjax.engine.core import Core
from specjax.engine.grammar import Constraint, Grammars
from specjax.engine.loop import Loop
from specjax.engine.memory import plan_memory
from specjax.engine.output import Delta, Output, Result
from specjax.engine.planner import Planner
from specjax.engine.prompts import Prompt, each_prompt, token_ids
from specjax.engine.runner import Runner
from specjax.engine.streams import AsyncStream, Prepared, Stream
from specjax.errors import InputError
from specjax.loading.drafter import build_drafter
from specjax.loading.mesh import make_mesh
from specjax.loading.model import build_model
from specjax.loading.options import EngineOptions
from specjax.loading.source import locate
from specjax.loading.tokenizer import Tokenizer, choose_tokenizer
from specjax.models.decoder import Decoder
from specjax.sampling.params import SamplingParams
from specjax.scheduler.scheduler import Capacity, Request, Scheduler
from specjax.step.cache import check_drafter
from specjax.step.request import checked_prompt, length_limit, params_for_each, samples_of

logger = logging.getLogger(__name__)

type Prompts = Sequence[Prompt] | Prompt
type Params = SamplingParams | Sequence[SamplingParams] | None
type Variables = Mapping[str, Any] | None

_BAKED_INTO_THE_MODEL = (
    "model_path",
    "tokenizer_path",
    "chat_template",
    "dtype",
    "load_format",
    "json_model_override_args",
    "kernels",
    "quantization",
    "kv_cache_dtype",
    "tp_size",
    "ep_size",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    waiting: int
    running: int
    pages: int
    free_pages: int
    cached_pages: int
    preemptions: int
    compile_seconds: float
    rounds_by_length: dict[int, int]  # How often a round gave a request so many tokens.
    rounds_by_width: dict[int, int]  # How often adaptive width chose so many nodes.

    @property
    def used_pages(self) -> int:
        return self.pages - self.free_pages - self.cached_pages


class Engine:
    """Generates text from one model, for any number of callers on any threads.

    The keyword options are the fields of `EngineOptions`. `drafter` takes the place of
    `speculative_algorithm`.
    """

    def __init__(
        self, model_path: str | os.PathLike[str], *, drafter: Drafter | None = None, **options: Any
    ) -> None:
        settings = EngineOptions.from_keywords(model_path=model_path, **options)
        use_persistent_cache()
        mesh = make_mesh(settings.tp_size, settings.ep_size)
        folder = locate(settings.model_path, weights=settings.load_format != "dummy")
        tokenizer = choose_tokenizer(folder, settings.tokenizer_path, settings.chat_template)
        model = build_model(
            folder,
            tokenizer,
            dtype=settings.dtype,
            load_format=settings.load_format,
            kernels=settings.kernels,
            overrides=settings.json_model_override_args,
            page_size=settings.page_size,
            quantization=settings.quantization,
            kv_cache_dtype=settings.kv_cache_dtype,
            mesh=mesh,
        )
        self._start(settings, model, tokenizer, drafter)

    def sibling(self, *, drafter: Drafter | None = None, **changes: Any) -> "Engine":
        """Another engine on the same weights, with a cache of its own and some options changed."""
        for name in changes.keys() & _BAKED_INTO_THE_MODEL:
            raise InputError(name, "can't differ between engines that share weights")
        settings = vars(self.options)
        if drafter is not None:
            settings = {k: v for k, v in settings.items() if not k.startswith("speculative_")}
        elif not any(name.startswith("speculative_") for name in changes):
            drafter = self._users_drafter
        other = Engine.__new__(Engine)
        other._start(
            EngineOptions.from_keywords(**settings | changes), self.model, self.tokenizer, drafter
        )
        return other

    def _start(
        self,
        options: EngineOptions,
        model: Decoder,
        tokenizer: Tokenizer | None,
        drafter: Drafter | None,
    ) -> None:
        self._users_drafter = drafter
        if model.kernels.name == "hopper" and (
            problem := hopper_obstacle(model.config.head_dim, options.page_size)
        ):
            raise InputError("page_size", f"the hopper kernels can't run: {problem}")
        if drafter is None:
            drafter = build_drafter(options, model, tokenizer)
        elif options.speculative_algorithm != "AUTO" or options.speculative_draft_model_path:
            raise InputError("drafter", "replaces the speculative options; pass one or the other")
        check_drafter(drafter, model.config)
        budget = plan_memory(options, model, drafter)
        layout, forced = budget.layout, options.force_single_token_verify
        self.options, self.model, self.tokenizer, self.drafter = options, model, tokenizer, drafter
        self.context_length, self.pool_tokens = (
            layout.context_length,
            layout.pages * layout.page_size,
        )
        logger.info(
            "The KV cache holds %d tokens, for up to %d requests.", self.pool_tokens, layout.slots
        )

        capacity = Capacity(
            slots=layout.slots,
            pages=layout.pages,
            page_size=layout.page_size,
            chunk=budget.chunk,
            tokens_a_round=1 if forced else depth_limit(drafter) + 1,
            prefix_cache=not options.disable_radix_cache,
            lookahead=int(drafter.reads_next_token),
        )
        fixed = options.num_continuous_decode_steps
        # Launching a round on a GPU can take the host longer than a small model takes to run it.
        repeats = range(fixed or 1, 1 + (fixed or (4 if model.device.platform == "gpu" else 1)))
        runner = Runner(model, drafter, budget, forced, repeats[-1])
        self._grammars, self.max_running_requests = Grammars(tokenizer, model.config), layout.slots
        adapts = self._users_drafter is None and drafter.num_nodes > 1 and not options.fixes_width
        tuner = Tuner(drafter.num_nodes, keeps_state(drafter)) if adapts else None
        overlap = not options.disable_overlap_schedule
        planner = Planner(Scheduler(capacity), tuner, repeats)
        self._loop = Loop(Core(runner, planner, model.config, overlap))
        self._close = weakref.finalize(self, self._loop.close)

    def generate(
        self, prompts: Prompts, params: Params = None, chat_template_kwargs: Variables = None
    ) -> list[Result]:
        """One result for each prompt, in order; with `n`, that many in a row."""
        with self.stream(prompts, params, chat_template_kwargs) as stream:
            return _results(stream)

    def stream(
        self, prompts: Prompts, params: Params = None, chat_template_kwargs: Variables = None
    ) -> Stream:
        """Starts the requests at once, and yields their deltas as they come."""
        return Stream(self, self._loop, self._prepare(prompts, params, chat_template_kwargs))

    async def generate_async(
        self, prompts: Prompts, params: Params = None, chat_template_kwargs: Variables = None
    ) -> list[Result]:
        """`generate` for asyncio. Cancelling it aborts its requests."""
        with await self.start(prompts, params, chat_template_kwargs) as stream:
            return _results([delta async for delta in stream if delta.result])

    def stream_async(
        self, prompts: Prompts, params: Params = None, chat_template_kwargs: Variables = None
    ) -> AsyncStream:
        """`stream` for `async for`."""
        return AsyncStream(self, self._loop, self._prepare(prompts, params, chat_template_kwargs))

    async def start(
        self, prompts: Prompts, params: Params = None, chat_template_kwargs: Variables = None
    ) -> AsyncStream:
        """`stream_async` that tokenizes, and compiles grammars, off the event loop."""
        prepared = await asyncio.to_thread(self._prepare, prompts, params, chat_template_kwargs)
        return AsyncStream(self, self._loop, prepared)

    def warm_up(self) -> None:
        """Compiles every step now, so that no request ever waits for the compiler."""
        self._loop.call(Core.warm_up).result()

    def flush_cache(self) -> None:
        """Forgets every cached prefix."""
        self._loop.call(lambda core: core.scheduler.pages.forget()).result()

    def stats(self) -> Stats:
        return self._loop.call(_stats).result()

    async def stats_async(self) -> Stats:
        """The loop answers between two steps, so this also shows that it is moving."""
        return await asyncio.wrap_future(self._loop.call(_stats))

    def close(self) -> None:
        """Aborts what is running and frees the cache. The weights go when the engine does."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, prompts: Prompts, params: Params, variables: Variables = None) -> Prepared:
        """Checks every request before any starts."""
        config, items = self.model.config, each_prompt(prompts)
        prepared: list[tuple[Request, Output, Constraint | None]] = []
        for index, one in enumerate(params_for_each(params, len(items), config)):
            one = _with_control_stops(one, self.tokenizer)
            ids = token_ids(items[index], self.tokenizer, variables, self.context_length)
            ids = checked_prompt(ids, config, self.context_length)
            limit = length_limit(len(ids), one, self.context_length)
            needed = limit if one.max_new_tokens else len(ids) + 1
            if needed > self.pool_tokens:
                problem = (
                    f"the KV cache holds {self.pool_tokens} tokens, but a request needs {needed}"
                )
                raise InputError("max_total_tokens", problem)
            limit = min(limit, self.pool_tokens)
            constraint = self._grammars.compile(one, ids)
            for sample in samples_of(one):
                output = Output(
                    len(prepared), ids, sample, limit, self.tokenizer, config.eos_token_ids
                )
                request = Request(list(ids), limit, run_whole_prompt=one.prompt_logprobs)
                prepared.append((request, output, constraint.copy() if constraint else None))
        return prepared


def _with_control_stops(params: SamplingParams, tokenizer: Tokenizer | None) -> SamplingParams:
    """Control tokens never reach the text, so a stop string that spells one stops by its id."""
    if not params.stop:
        return params
    if tokenizer is None:
        raise InputError("stop", "this model has no tokenizer.json; use stop_token_ids")
    ids = [token for token in map(tokenizer.control_id, params.stop) if token is not None]
    return dataclasses.replace(params, stop_token_ids=[*params.stop_token_ids, *ids])


def _results(deltas: Iterable[Delta]) -> list[Result]:
    ended = {delta.index: delta.result for delta in deltas if delta.result}
    return [ended[index] for index in range(len(ended))]


def _stats(core: Core) -> Stats:
    scheduler, pages = core.scheduler, core.scheduler.pages
    return Stats(
        waiting=len(scheduler.waiting),
        running=len(scheduler.running),
        pages=pages.count,
        free_pages=pages.available - pages.cached,
        cached_pages=pages.cached,
        preemptions=scheduler.preemptions,
        compile_seconds=core.runner.compile_seconds,
        rounds_by_length=dict(core.rounds_by_length),
        rounds_by_width=dict(core.planner.rounds_by_width),
    )
