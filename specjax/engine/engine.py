"""The public face of the engine."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Self

from specjax.drafters import Drafter
from specjax.engine.assembly import adopt, load, new_core, options_for, sampling_defaults
from specjax.engine.control import Control
from specjax.engine.core import EngineCore
from specjax.engine.inputs import Preparation, PromptCheck, Sample, in_slices
from specjax.engine.multihost import Leader, check_followers, lead
from specjax.engine.outputs import Delta, Result
from specjax.engine.replicas import Replicas
from specjax.engine.residence import Residence, SharedWeights
from specjax.engine.stats import Stats, stats_of, total
from specjax.engine.streams import AsyncStream, Stream
from specjax.errors import EngineError, InputError
from specjax.loading.drafters.build import build_drafter
from specjax.loading.drafters.update import DrafterWeights, moved_to
from specjax.loading.update import Weights
from specjax.lookup.history import History
from specjax.models.config import ModelConfig
from specjax.models.decoder import Decoder
from specjax.options import EngineOptions
from specjax.parallel.sharding import outside_callers_mesh
from specjax.runner.channel import Channel
from specjax.runner.compile.executable_cache import in_place_of_jaxs_cache
from specjax.runner.model_runner import ModelRunner
from specjax.sampling.params import SamplingParams
from specjax.text.grammar.masks import Grammars
from specjax.text.prompts import Prompt
from specjax.text.tokenizer import Tokenizer
from specjax.text.tools.formats import choose_format

type Prompts = Sequence[Prompt] | Prompt
type Params = SamplingParams | Sequence[SamplingParams] | None
type Variables = Mapping[str, Any] | None

_BAKED_INTO_THE_MODEL = (
    "model_path",
    "revision",
    "tokenizer_path",
    "chat_template",
    "tool_call_parser",
    "dtype",
    "load_format",
    "json_model_override_args",
    "kernels",
    "quantization",
    "kv_cache_dtype",
    "tp_size",
    "ep_size",
    "dp_size",
    "enable_dp_attention",
    "nnodes",
)


@dataclasses.dataclass(frozen=True)
class EngineInfo:
    """What an engine runs. No update changes it."""

    config: ModelConfig
    dtype: str
    device_kind: str
    kernels: str
    drafter: str  # Its class's name.
    draft_nodes: int

    @classmethod
    def of(cls, model: Decoder, drafter: Drafter) -> Self:
        arithmetic = model.dtype.name, model.device.device_kind, model.kernels.name
        return cls(model.config, *arithmetic, type(drafter).__name__, drafter.num_nodes)


class Engine:
    """Generates text from one model, for any number of callers on any threads.

    `model_path` may also be a model from `load_model`, which the engine copies, and `tokenizer`
    then replaces that model's own. The keyword options are the fields of `EngineOptions`.
    `drafter` takes the place of `speculative_algorithm`.
    """

    @outside_callers_mesh()
    def __init__(
        self,
        model_path: str | os.PathLike[str] | Decoder,
        *,
        drafter: Drafter | None = None,
        tokenizer: Tokenizer | None = None,
        **options: Any,
    ) -> None:
        if isinstance(model_path, Decoder):
            settings = options_for(model_path, options)
        elif tokenizer is not None:
            raise InputError("tokenizer", "goes with a model in memory; use tokenizer_path")
        else:
            options["model_path"] = model_path
            settings = EngineOptions(**options)
        if settings.node_rank:
            raise InputError(
                "node_rank", "only node 0 has an Engine; call specjax.follow on others"
            )
        if settings.nnodes > 1 and (drafter is not None or not isinstance(settings.kernels, str)):
            raise InputError("nnodes", "your own drafter or kernels can't be sent to other nodes")
        choose_format(settings.tool_call_parser, None)  # Refuses a bad name before weights load.
        channel = lead(settings) if settings.nnodes > 1 else None
        if isinstance(model_path, Decoder):
            models, tokenizer = adopt(model_path, tokenizer, settings)
            if isinstance(drafter, Drafter):
                drafter = moved_to(drafter, model_path, models[0])
        else:
            no_drafter = dataclasses.replace(settings, speculative_algorithm="NONE")
            models, tokenizer = load(settings if drafter is None else no_drafter)
        if tokenizer:
            tokenizer.tool_call_parser = settings.tool_call_parser
        if channel:
            check_followers(channel, models[0])
        path = "" if isinstance(model_path, Decoder) else settings.model_path
        self._start(settings, SharedWeights(models, path), tokenizer, drafter, channel)

    @outside_callers_mesh()
    def sibling(self, *, drafter: Drafter | None = None, **changes: Any) -> "Engine":
        """Another engine on the same weights, with a cache of its own and some options changed."""
        for name in changes.keys() & _BAKED_INTO_THE_MODEL:
            raise InputError(name, "can't differ between engines that share weights")
        if self.options.nnodes > 1:
            raise InputError("nnodes", "several nodes can run only one engine")
        settings = vars(self.options)
        if drafter is not None:
            settings = {k: v for k, v in settings.items() if not k.startswith("speculative_")}
        elif not any(name.startswith("speculative_") for name in changes):
            drafter = None if self._residence.built_drafter else self.drafter
        other = Engine.__new__(Engine)
        with (shared := self._residence.shared).for_another_engine():
            other._start(EngineOptions(**settings | changes), shared, self.tokenizer, drafter)
        return other

    def _start(
        self,
        options: EngineOptions,
        shared: SharedWeights,
        tokenizer: Tokenizer | None,
        drafter: Drafter | None,
        channel: Channel | None = None,
    ) -> None:
        if drafter is not None and (
            options.speculative_algorithm != "AUTO" or options.speculative_draft_model_path
        ):
            raise InputError("drafter", "replaces the speculative options; pass one or the other")
        models = shared.models
        drafters = [
            build_drafter(options, model, tokenizer) if drafter is None else drafter
            for model in models
        ]
        new_runner = functools.partial(Leader, channel) if channel else ModelRunner
        cores = [
            new_core(options, *pair, adapts=drafter is None, new_runner=new_runner)
            for pair in zip(models, drafters, strict=True)
        ]
        tokens = options.history_tokens(cores[0].scheduler.policy.buckets.adaptive)
        history = History(tokens) if tokens and drafters[0].num_nodes > 1 else None
        for core in cores:
            core.references.history = history
        self.options = options
        self.tokenizer = tokenizer
        self.info = EngineInfo.of(models[0], drafters[0])
        layout = min((core.runner.layout for core in cores), key=lambda x: x.pages)
        self.context_length = layout.context_length
        self.max_running_requests = layout.slots
        # Of one replica or DP rank, so no request can be longer.
        self.pool_tokens = layout.pages // options.attention_dp_size * layout.page_size
        self._grammars = Grammars(tokenizer, models[0].config, drafters[0].num_nodes > 1)
        self._replicas = Replicas(cores)
        self._close = weakref.finalize(self, _close, self._replicas, channel)
        is_built = drafter is None
        self._residence = Residence(shared, options, tokenizer, drafters, self._replicas, is_built)
        self._control = Control(self._residence, channel)

    @property
    def model(self) -> Decoder:
        """The engine's own weights, to read. Only `update_weights` may change them."""
        self._residence.shared.is_exposed = True
        return self._residence.shared.models[0]

    @model.setter
    def model(self, _: Decoder) -> None:
        raise AttributeError("engine.model can't be assigned; call engine.update_weights(model)")

    @property
    def drafter(self) -> Drafter:
        self._residence.shared.is_exposed = True  # It may borrow the model's weights.
        return self._residence.drafters[0]

    @drafter.setter
    def drafter(self, _: Drafter) -> None:
        raise AttributeError("engine.drafter can't be assigned; call engine.update_drafter")

    @property
    def weight_version(self) -> str:
        return self._residence.shared.version

    @property
    def model_path(self) -> str:
        """Where the present weights were read from, or "" if they came from memory."""
        return self._residence.shared.path

    @property
    def fingerprint(self) -> str | None:
        """A digest of what decides the output. Once it has been read, each update renews it."""
        return self._control.fingerprint()

    @functools.cached_property
    def sampling_defaults(self) -> Mapping[str, float]:
        """The fields of `SamplingParams` that the model's generation_config.json recommends."""
        return sampling_defaults(self.options)

    def generate(
        self, prompts: Prompts, params: Params = None, chat_template_kwargs: Variables = None
    ) -> list[Result]:
        """One result for each prompt, in order; with `n`, that many in a row."""
        prepared = list(self._prepare(prompts, params, chat_template_kwargs))
        with Stream(self, self._replicas, prepared, streams=False) as stream:
            return _results(stream)

    def stream(
        self, prompts: Prompts, params: Params = None, chat_template_kwargs: Variables = None
    ) -> Stream:
        """Starts the requests at once, and yields their deltas as they come."""
        prepared = list(self._prepare(prompts, params, chat_template_kwargs))
        return Stream(self, self._replicas, prepared)

    async def generate_async(
        self, prompts: Prompts, params: Params = None, chat_template_kwargs: Variables = None
    ) -> list[Result]:
        """`generate` for asyncio. Cancelling it aborts its requests."""
        prepared = await in_slices(self._prepare(prompts, params, chat_template_kwargs), None)
        with AsyncStream(self, self._replicas, prepared, streams=False) as stream:
            return _results([delta async for delta in stream])

    def stream_async(
        self, prompts: Prompts, params: Params = None, chat_template_kwargs: Variables = None
    ) -> AsyncStream:
        """`stream` for `async for`."""
        prepared = list(self._prepare(prompts, params, chat_template_kwargs))
        return AsyncStream(self, self._replicas, prepared)

    async def start(
        self,
        prompts: Prompts,
        params: Params = None,
        chat_template_kwargs: Variables = None,
        *,
        executor: Executor | None = None,
        check: PromptCheck | None = None,
        history_needs_key: bool = False,
    ) -> AsyncStream:
        """`stream_async` that tokenizes, and compiles grammars, off the event loop.

        That runs on `executor`, by default the loop's, and ends when this is cancelled.
        `check` sees each prompt's ids and parameters before any request starts, and may raise.
        With `history_needs_key`, as on a server, a request that has neither a `cache_salt` nor a
        `prompt_cache_key` drafts from no earlier one, and no later one drafts from it.
        """
        samples = self._prepare(prompts, params, chat_template_kwargs, check, history_needs_key)
        prepared = await in_slices(samples, executor)
        return AsyncStream(self, self._replicas, prepared)

    def warm_up(self, *, reuse: bool = False) -> None:
        """Compiles every step now, so that no request ever waits for the compiler.

        With `reuse`, executables that an earlier process saved are loaded without tracing, so a
        patch to specjax at run time would be ignored. Your own drafter or kernels turn it off.
        """
        reuse &= self._residence.built_drafter and isinstance(self.options.kernels, str)
        reuse &= not self.options.names_own_drafter
        saved = in_place_of_jaxs_cache() if reuse else contextlib.nullcontext()
        with self._control.resident(), saved as cache_root:
            self._on_each(lambda core: core.warm_up(cache_root))

    def update_weights(
        self, weights: Weights, *, version: str | None = None, running: str = "finish"
    ) -> str:
        """Replaces the model's weights with copies of these, and returns their version.

        `weights` is a model, a folder, or a mapping from published tensor names to arrays. They
        are all checked before anything changes. Requests that have been submitted "finish" first,
        "continue" under the new weights, or "abort".
        """
        return self._control.update_weights(weights, version, running)

    def update_drafter(self, weights: DrafterWeights) -> None:
        """Replaces the drafter's weights with those of a like drafter, its network or a folder."""
        self._control.update_drafter(weights)

    def pause(self, running: str = "keep") -> None:
        """Runs no step until `resume`. Requests "keep" their place, "finish" first, or "abort"."""
        self._control.pause(running)

    def resume(self) -> None:
        self._control.resume()

    @property
    def is_paused(self) -> bool:
        return self._control.is_paused

    def release_memory(self, *, cache: bool = True, weights: bool = True) -> None:
        """Frees the KV cache, and moves the weights to the host, until `resume_memory`."""
        self._control.release_memory(cache, weights)

    def resume_memory(self, *, cache: bool = True, weights: bool = True) -> None:
        self._control.resume_memory(cache, weights)

    def flush_cache(self) -> None:
        """Empties the prefix cache, and the history that requests draft from."""
        self._on_each(EngineCore.flush_cache)

    def stats(self) -> Stats:
        return total(self._on_each(stats_of))

    async def stats_async(self) -> Stats:
        """The engine's thread answers between two steps, so this doubles as a liveness check."""
        return total(await asyncio.gather(*map(asyncio.wrap_future, self._replicas.call(stats_of))))

    def close(self) -> None:
        """Aborts all requests and frees the KV cache. The weights are freed with the engine."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _on_each[T](self, command: Callable[[EngineCore], T]) -> list[T]:
        return self._replicas.on_each(command)

    def _prepare(
        self,
        prompts: Prompts,
        params: Params,
        variables: Variables = None,
        check: PromptCheck | None = None,
        history_needs_key: bool = False,
    ) -> Iterator[Sample]:
        """Callers exhaust this before submitting any request, so one bad prompt starts none."""
        self._control.check_ready()
        rules = self.context_length, self.pool_tokens, history_needs_key
        preparation = Preparation(self.info.config, self.tokenizer, self._grammars, *rules)
        for sample in preparation.samples(prompts, params, variables, check):
            if not self._close.alive:
                raise EngineError("the engine is closed")
            yield sample


def _close(replicas: Replicas, channel: Channel | None) -> None:
    replicas.close()
    if channel:
        channel.close()


def _results(deltas: Iterable[Delta]) -> list[Result]:
    ended = {delta.index: delta.result for delta in deltas if delta.result}
    return [ended[index] for index in range(len(ended))]
