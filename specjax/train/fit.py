"""The training loop, and the checkpoints that it resumes from."""

import collections
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from specjax import EngineError, InputError
from specjax.engine.memory import free_bytes
from specjax.layers.sharding import sharding_of
from specjax.models.decoder import Decoder
from specjax.progress import track
from specjax.train import batches
from specjax.train.answers import Answer
from specjax.train.batches import Candidates, Packed, Shape, Shard
from specjax.train.checkpoints import Checkpoints, Progress
from specjax.train.design import Design
from specjax.train.features import Extractor, Features
from specjax.train.loss import Frozen, loss, right_drafts
from specjax.train.network import Network, Weights

logger = logging.getLogger(__name__)

_SHARD_BYTES = 15 * 2**27  # Under 2 GiB, so indices take 32 bits.
_HELD_OUT = 256
_CANDIDATES = 8192
_LONGEST_GAP = 8192
_STEPS_AHEAD = 4  # Enough to keep the device busy, and few enough to trust the clock.
_RISING_STEPS = 150
_REPORTS = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    steps: int | None
    seconds: float | None  # For the whole command. The run ends at whichever limit comes first.
    batch_size: int
    learning_rate: float
    teacher_temperature: float
    seed: int
    checkpoint_seconds: float
    memory_fraction: float | None


@dataclasses.dataclass(frozen=True)
class Trained:
    network: Network
    weights: Weights
    sizes: np.ndarray
    steps: int
    accept_lengths: dict[str, float]  # Held out, by source.


def hold_out(answers: Sequence[Answer]) -> tuple[list[Answer], list[Answer]]:
    """Those to train on, and greedy ones to measure on. They have no prompt in common."""

    def prompt(answer: Answer) -> bytes:
        return answer.tokens[: answer.prompt_length].tobytes()

    greedy = [answer for answer in answers if answer.greedy] or answers
    held = list(greedy[: min(_HELD_OUT, 1 + len(greedy) // 16)])
    prompts = set(map(prompt, held))
    if not (rest := [answer for answer in answers if prompt(answer) not in prompts]):
        raise InputError("prompts", "training needs answers to at least two different prompts")
    return rest, held


def _rate_at(progress: Progress) -> float:
    """A short rise, a plateau, and a long straight fall to nothing."""
    rise = max((progress.steps + 1) / _RISING_STEPS, progress.share / 0.1)
    return min(rise, 1.0, (1 - progress.share) / 0.8)


def _compile(function: Callable[..., Any], *arguments: Any, **options: Any) -> Callable[[], Any]:
    """Traces now, and returns what compiles."""
    lowered = jax.jit(function, **options).lower(*arguments)
    # cuBLAS does these products well, and tuning Triton's would take longer than a short run gains.
    return lambda: lowered.compile({"xla_gpu_enable_triton_gemm": False})


class Trainer:
    def __init__(self, target: Decoder, design: Design, answers: Sequence[Answer], plan: Plan):
        self._target, self._plan = target, plan
        self._everywhere = sharding_of(target.mesh, ())
        config, (training, held) = target.config, hold_out(answers)
        length = -(-max(len(answer.tokens) for answer in answers) // 64) * 64
        self._shape, self._held = Shape(plan.batch_size, length), Shard(held)
        tokens = np.concatenate([answer.tokens for answer in training])
        counts = np.bincount(tokens, minlength=config.token_count)[: config.token_count]
        self._candidates = Candidates(counts, _CANDIDATES)
        if design.mask_token is None:
            design = dataclasses.replace(design, mask_token=int(counts.argmin()))
        self.network = Network(design, target)
        self._row_bytes = len(self.network.feature_layers) * (config.width + 4)
        self._shards = batches.cut_into_shards(training, _SHARD_BYTES // self._row_bytes)
        self._rows = max(int(shard.starts[-1]) for shard in self._shards)
        self._optimizer = self.network.optimizer(target.dtype)
        count = sum(int(np.prod(shape)) for shape in self.network.shapes.values())
        line = "Training %.1f million weights on %d answers; with their prompts, %d tokens."
        logger.info(line, count / 1e6, len(training), len(tokens))

    def step(
        self, state: Any, frozen: Frozen, features: Features, batch: Packed, *rest: Any
    ) -> tuple[Any, jax.Array]:
        (weights, moments), (candidates, rate) = state, rest
        value, gradient = jax.value_and_grad(loss)(
            weights, self.network, frozen, features, batch, candidates, self._temperature
        )
        updates, moments = self._optimizer.update(gradient, moments, weights)
        return (optax.apply_updates(weights, optax.tree.scale(-rate, updates)), moments), value

    @property
    def _temperature(self) -> float:
        return max(self._plan.teacher_temperature, 1e-3)

    def blank_arguments(self) -> tuple[Any, ...]:
        """Those of `step`, as shapes."""

        def blank(dtype: Any, *shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=self._everywhere)

        target, network, size = self._target, self.network, self._candidates.size
        layers, width = len(network.feature_layers), target.config.width
        rows = self._shape.rows, self._shape.length
        weights = {path: blank(jnp.float32, *shape) for path, shape in network.shapes.items()}
        moments = jax.eval_shape(self._optimizer.init, weights)
        return (
            (weights, jax.tree.map(lambda x: blank(x.dtype, *x.shape), moments)),
            Frozen(
                target.embedding[...],
                blank(target.dtype, *network.head.shape),
                blank(jnp.float32, layers, width),
            ),
            Features(blank(jnp.int8, *rows, layers * width), blank(jnp.float32, *rows, layers)),
            self._shape.blank(),
            (blank(jnp.int32, size), blank(jnp.float32, size)),
            blank(jnp.float32),
        )

    def run(
        self, folder: Path, started: float, first_weights: Callable[[np.ndarray], Weights] | None
    ) -> Trained:
        """`started` is when the command did. `first_weights` takes the features' usual sizes."""
        plan, network, target = self._plan, self.network, self._target
        checkpoints, blanks = Checkpoints(folder, network.settings), self.blank_arguments()
        (state, frozen), progress = blanks[:2], checkpoints.progress

        def measure(weights: Weights, *rest: Any) -> jax.Array:
            return right_drafts(weights, network, *rest)

        with ThreadPoolExecutor(2) as threads:  # These two compile while features are computed.
            step = threads.submit(_compile(self.step, *blanks, donate_argnums=0))
            self._measure = threads.submit(_compile(measure, state[0], *blanks[1:4]))
            lanes = 4 if target.device.platform == "cpu" else 64
            self._extractor = Extractor(target, network.feature_layers, lanes, self._shape.length)
            if progress.steps:
                state, sizes = checkpoints.restore((state, frozen.sizes))
                logger.info("Resuming after step %d.", progress.steps)
            else:
                sizes = self._extractor.usual_sizes(self._shards[0].answers)
                weights = (first_weights or (lambda x: network.first_weights(x, plan.seed)))(sizes)
                weights = jax.device_put(weights, self._everywhere)
                state = weights, jax.jit(self._optimizer.init)(weights)
            self._sizes, head = np.asarray(sizes), network.head.astype(target.dtype)
            placed = jax.device_put(
                (state, Frozen(frozen.embedding, head, sizes)), self._everywhere
            )
            state, self._frozen = placed
            rows = int(self._held.starts[-1])
            self._held_features = self._extractor.extract(self._held.answers, self._sizes, rows)
            kept = self._keep_features(step)
        with contextlib.closing(checkpoints):
            state = self._loop(step.result(), state, kept, progress, started, checkpoints)
        accepted = self._accept_lengths(state[0])
        return Trained(network, jax.device_get(state[0]), self._sizes, progress.steps, accepted)

    def _features(self, number: int) -> Features:
        return self._extractor.extract(self._shards[number].answers, self._sizes, self._rows)

    def _keep_features(self, step: Future[Any]) -> list[Features]:
        """Those of as many shards as leave room for a step, and for one more shard."""
        room = free_bytes(self._target.device, self._plan.memory_fraction)
        size, start, kept = self._rows * self._row_bytes, time.perf_counter(), []
        for number in track(range(len(self._shards)), len(self._shards), "Computing features"):
            needed = (number + 1 + (number + 1 < len(self._shards))) * size
            # Only near the limit is the step's own need worth waiting for.
            if needed > room / 2 and needed > room - _temporary_bytes(step.result()):
                break
            kept.append(self._features(number))
        jax.block_until_ready(kept)
        line = "Computed %.1f GB of features in %.0f s."
        logger.info(line, len(kept) * size / 1e9, time.perf_counter() - start)
        if missing := len(self._shards) - len(kept):
            line = "%d of %d parts of the features don't fit, so each epoch computes them again."
            logger.warning(line, missing, len(self._shards))
        return kept

    def _loop(
        self,
        step: Callable[..., Any],
        state: Any,
        kept: list[Features],
        progress: Progress,
        started: float,
        checkpoints: Checkpoints,
    ) -> Any:
        plan, before = self._plan, dataclasses.replace(progress)
        start = saved = reported = time.perf_counter()
        schedule = _schedule(plan, before, spent=start - started)
        gap = max(min(self._target.config.max_positions - self._shape.length, _LONGEST_GAP), 0)
        source = batches.training_batches(self._shards, self._shape, gap, plan.seed, before.steps)
        losses: collections.deque[jax.Array] = collections.deque()
        recent: list[float] = []
        loaded, anchors = None, 0
        progress.share = schedule(progress.steps, 0.0)
        while progress.share < 1:
            number, places, batch = next(source)
            if number != loaded:
                features = None  # Frees a shard that wasn't kept, before the next is made.
                features = kept[number] if number < len(kept) else self._features(number)
                loaded = number
            assert features is not None
            candidates = self._candidates.draw(batch.tokens, plan.seed, progress.steps)
            rate = np.float32(plan.learning_rate * _rate_at(progress))
            state, value = step(state, self._frozen, features.take(places), batch, candidates, rate)
            losses.append(value)
            anchors += np.count_nonzero(batch.following)

            now, tenth = time.perf_counter(), int(progress.share * _REPORTS)
            progress.steps, progress.seconds = progress.steps + 1, before.seconds + now - started
            progress.share = schedule(progress.steps, now - start)
            reports = int(progress.share * _REPORTS) > tenth or now - reported > 60
            saves = progress.share >= 1 or now - saved >= plan.checkpoint_seconds
            while len(losses) > (0 if reports or saves else _STEPS_AHEAD):
                recent.append(float(losses.popleft()))
                if not np.isfinite(recent[-1]):
                    raise EngineError("the loss is not finite; lower --learning-rate")
            if saves:
                checkpoints.save((state, self._frozen.sizes), progress)
                saved = time.perf_counter()
            if reports:
                accepted = self._accept_lengths(state[0])
                logger.info(
                    "%3.0f%%  step %d  loss %.3f  %.0f anchors/s  held-out accept length: %s",
                    100 * min(progress.share, 1),
                    progress.steps,
                    np.mean(recent),
                    anchors / (now - reported),
                    ", ".join(f"{length:.2f} {name}" for name, length in accepted.items()),
                )
                recent, anchors, reported = [], 0, time.perf_counter()
        return state

    def _accept_lengths(self, weights: Weights) -> dict[str, float]:
        """What a greedy chain of drafts would give on the held-out answers, round by round."""
        held, launched = self._held, []
        for places, batch in batches.every_anchor(held, self._shape):
            features = self._held_features.take(places)
            counts = self._measure.result()(weights, self._frozen, features, batch)
            launched.append((np.take_along_axis(places, batch.anchors, axis=1), batch, counts))
        right = np.zeros(held.starts[-1], int)
        for places, batch, counts in launched:
            right[places[batch.following > 0]] = np.asarray(counts)[batch.following > 0]
        tokens: collections.Counter[str] = collections.Counter()
        rounds: collections.Counter[str] = collections.Counter()
        for answer, start in zip(held.answers, held.starts, strict=False):
            at, last = start + answer.prompt_length, start + len(answer.tokens) - 1
            tokens[answer.source] += int(last - at)
            while at < last:
                at += 1 + right[at]
                rounds[answer.source] += 1
        return {source: tokens[source] / rounds[source] for source in sorted(tokens)}


def _temporary_bytes(step: jax.stages.Compiled) -> int:
    return getattr(step.memory_analysis(), "temp_size_in_bytes", 0)


def _schedule(plan: Plan, before: Progress, spent: float) -> Callable[[int, float], float]:
    """From the steps taken, and the seconds that this run has trained, to the share done."""
    left = np.inf
    if plan.seconds:
        left = plan.seconds - before.seconds - spent
        if left < (least := 0.1 * plan.seconds * (1 - before.share)):
            logger.warning(
                "The time is nearly up. Training for %.0f s all the same.", left := least
            )

    def share(steps: int, seconds: float) -> float:
        by_steps = steps / plan.steps if plan.steps else 0.0
        if not plan.seconds:
            return by_steps
        return max(by_steps, before.share + (1 - before.share) * seconds / max(left, 1e-9))

    return share
