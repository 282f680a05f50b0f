"""Keeps an engine's drafter in step with a policy that is being trained, from its rollouts."""

import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from specjax import Engine, InputError, Result
from specjax.errors import check_int, check_number
from specjax.files import read_json
from specjax.loading.drafters.bundled import find_bundled
from specjax.loading.formats import checkpoint
from specjax.loading.formats.lazy_tensor import schemes_in
from specjax.loading.formats.tensors import open_tensors
from specjax.loading.hub import locate
from specjax.parallel.sharding import outside_callers_mesh
from specjax.sampling.params import MAX_TEMPERATURE
from specjax.train import export, fit
from specjax.train.answer_files import Answer
from specjax.train.design import design_of
from specjax.train.origin import Origin
from specjax.train.plan import Plan
from specjax.train.run import borrowed


class DrafterRefresher:
    """Fine-tunes a drafter that `specjax train` made, and swaps it into the engine.

    Each refresh goes on from the last, and replaces the drafter in the folder `output`.
    """

    def __init__(
        self, engine: Engine, output: str | os.PathLike[str], *, overwrite: bool = False
    ) -> None:
        options = engine.options
        source: Path | None
        if path := options.speculative_draft_model_path:
            source = locate(path, weights=True, revision=options.revision_of(path))
        else:
            source = find_bundled(engine.model) if engine.drafter.feature_layers else None
        settings = read_json(source / "config.json") if source else {}
        if not source or "target_fingerprint" not in settings:
            raise InputError("engine", "has no drafter that `specjax train` made")
        self._engine = engine
        self._source = source
        self._design = design_of(settings)
        # A new drafter must have the old one's types, to run in the same programs.
        self._fp8 = bool(schemes_in(open_tensors(source)))
        self._output = os.fspath(output)
        checkpoint.check_output(self._output, overwrite=overwrite)

    @outside_callers_mesh()
    def refresh(
        self,
        prompts: Sequence[Sequence[int]],
        results: Sequence[Result],
        *,
        steps: int = 200,
        batch_size: int = 8,
        learning_rate: float = 5e-4,
        temperature: float = 1.0,
    ) -> None:
        """Trains on `results`, each with its prompt's ids, against the engine's present weights.

        `temperature` is that of the rollouts.
        """
        if [len(prompt) for prompt in prompts] != [result.prompt_tokens for result in results]:
            raise InputError("prompts", "must hold each result's prompt, as token ids")
        answers = [
            Answer(np.array([*prompt, *result.token_ids], np.int32), len(prompt), "rollouts", False)
            for prompt, result in zip(prompts, results, strict=True)
            if len(result.token_ids) > 1
        ]
        plan = Plan(
            steps=check_int("steps", steps, 1),
            seconds=None,
            batch_size=check_int("batch_size", batch_size, 1),
            learning_rate=check_number("learning_rate", learning_rate, 0, 1e6, above=True),
            teacher_temperature=check_number("temperature", temperature, 0, MAX_TEMPERATURE),
            seed=0,
            checkpoint_seconds=float("inf"),
            memory_fraction=None,
        )
        target = self._engine.model
        trainer = fit.Trainer(target, self._design, answers, plan)
        initial_weights = export.read_drafter(self._source, trainer.network, target)
        with borrowed(self._engine), tempfile.TemporaryDirectory() as work:
            origin = Origin(target, {}, trusting=True)
            trained = trainer.run(Path(work), origin, time.perf_counter(), initial_weights, ())
        export.write_drafter(trained, self._output, fp8=self._fp8, overwrite=True)
        self._source = Path(self._output).expanduser()
        self._engine.update_drafter(self._source)
