"""One turn of the engine: plan a step, launch it, then read the step before it."""

import dataclasses
from collections.abc import Callable, Iterable

import jax

from specjax.engine.output import Delta, Output
from specjax.engine.runner import Runner
from specjax.models.config import ModelConfig
from specjax.scheduler.scheduler import Request, Scheduler, Stay, Step
from specjax.step.cache import new_slot
from specjax.step.commit import Accepted


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    request: Request
    output: Output
    send: Callable[[Delta | Exception], None]  # Called on the engine's thread; must not block.


class Core:
    """Not thread-safe: `Loop` makes every call from one thread."""

    def __init__(
        self, runner: Runner, scheduler: Scheduler, config: ModelConfig, overlap: bool
    ) -> None:
        self.runner, self.scheduler = runner, scheduler
        self._config, self._overlap = config, overlap
        self._jobs: dict[Request, Job] = {}
        self._unread: tuple[Step, Accepted] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._jobs) or self._unread is not None

    def add(self, job: Job) -> None:
        self._jobs[job.request] = job
        self.scheduler.add(job.request)

    def abort(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.request in self._jobs:
                job.output.abort()
                self._report(job)

    def abort_all(self) -> None:
        self.abort(list(self._jobs.values()))

    def fail_all(self, error: Exception) -> None:
        for job in self._jobs.values():
            job.send(error)
        self._jobs.clear()

    def warm_up(self) -> None:
        self.runner.prepare(self.scheduler.prefill_shapes + self.scheduler.round_shapes)

    def turn(self) -> None:
        step = self.scheduler.next_step()
        launched = (step, self._launch(step)) if step else None
        if self._overlap:
            launched, self._unread = self._unread, launched
        if launched:
            self._read(*launched)

    def _launch(self, step: Step) -> Accepted:
        if step.admitted or step.shape not in self.runner.executables:
            # With every round that these requests could need, so that decoding never pauses.
            rounds = self.scheduler.round_shapes
            smaller = sum(shape.rows < len(self._jobs) for shape in rounds)
            self.runner.prepare([step.shape, *rounds[: smaller + 1]])
        for stay in step.admitted:
            output = self._jobs[stay.request].output
            request = new_slot(
                self._config,
                self.runner.layout,
                output.params,
                stay.request.tokens,
                prompt_length=output.prompt_length,
                limit=stay.request.limit,
                cached=stay.shared,
            )
            self.runner.admit(stay.slot, request)
        return self.runner.launch(step.shape, step.stays)

    def _read(self, step: Step, accepted: Accepted) -> None:
        accepted = jax.device_get(accepted)  # The only wait for the device.
        for row, stay in enumerate(step.stays):
            if self.scheduler.is_current(stay) and (accepted.count[row] or accepted.failed[row]):
                self._take(stay, accepted, row, in_round=step.shape.prefill_width is None)

    def _take(self, stay: Stay, accepted: Accepted, row: int, in_round: bool) -> None:
        job, real = self._jobs[stay.request], (row, slice(accepted.count[row]))
        found, top = accepted.logprobs, []
        if wanted := job.output.params.top_logprobs:
            pairs = zip(found.top_ids[real].tolist(), found.top[real].tolist(), strict=True)
            top = [dict(zip(ids[:wanted], values[:wanted], strict=True)) for ids, values in pairs]
        tokens, logprobs = accepted.tokens[real].tolist(), found.chosen[real].tolist()
        self.scheduler.record(stay, job.output.extend(tokens, logprobs, top, in_round=in_round))
        if accepted.failed[row]:
            job.output.abort("the model's logits were not finite")
        self._report(job)

    def _report(self, job: Job) -> None:
        if job.output.finish_reason:
            self.scheduler.remove(job.request)
            del self._jobs[job.request]
        job.send(job.output.take_delta(job.request.cached_tokens or 0))
