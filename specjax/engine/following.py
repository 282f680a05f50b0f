"""The two ends of a model on several hosts: a runner that passes on its calls, and their replay."""

import dataclasses
import logging
import os
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from specjax.engine.assembly import load, new_core
from specjax.engine.cluster import Channel
from specjax.engine.runner import Preview, Program, Runner
from specjax.errors import InputError
from specjax.loading.drafter import build_drafter
from specjax.loading.options import EngineOptions
from specjax.scheduler.shapes import Shape

logger = logging.getLogger(__name__)

# Each host may keep its files elsewhere.
_OWN = (
    "node_rank",
    "dist_init_addr",
    "model_path",
    "tokenizer_path",
    "speculative_draft_model_path",
)


def _written(program: Program) -> Any:
    return program if isinstance(program, str) else dataclasses.astuple(program)


def _read(written: Any) -> Program:
    if written == "score":
        return "score"
    return Preview(*written) if len(written) == 1 else Shape(*written)


def lead(options: EngineOptions) -> Channel:
    channel = Channel(options)
    channel.send(vars(options))
    return channel


class Leader(Runner):
    def __init__(self, channel: Channel, *args: Any) -> None:
        super().__init__(*args)
        self._channel = channel

    def prepare(self, programs: Iterable[Program]) -> None:
        if missing := [program for program in programs if program not in self.executables]:
            self._channel.send(["prepare", *map(_written, missing)])
            super().prepare(missing)

    def fill(self, *arrays: np.ndarray) -> None:
        self._channel.send(["fill"], arrays)
        super().fill(*arrays)

    def execute(self, program: Program, *arrays: np.ndarray) -> jax.Array:
        self._channel.send(["execute", _written(program)], arrays)
        return super().execute(program, *arrays)


def follow(model_path: str | os.PathLike[str], **options: Any) -> None:
    """Runs a node other than 0, until node 0's `Engine` closes.

    It takes `Engine`'s options, but besides its place and its own paths it uses node 0's.
    """
    own = EngineOptions.from_keywords(model_path=model_path, **options)
    if own.node_rank == 0:
        raise InputError("node_rank", "must be above 0, since node 0 runs the Engine")
    channel = Channel(own)
    if (given := channel.receive()[0]) is None:
        return
    kept = {name: getattr(own, name) or given[name] for name in _OWN}
    settings = EngineOptions(**given | kept | {"chat_template": None})
    (model,), tokenizer = load(settings)
    if (theirs := channel.receive()[0]) != repr(model.config):
        problem = "holds another model than node 0 has" if theirs else "node 0 failed to load it"
        raise InputError("model_path", problem)
    runner = new_core(settings, model, build_drafter(settings, model, tokenizer)).runner
    logger.info("Node %d is following node 0, with that node's options.", own.node_rank)
    while (message := channel.receive())[0] is not None:
        (order, *programs), arrays = message
        if order == "prepare":
            runner.prepare(map(_read, programs))
        elif order == "fill":
            runner.fill(*arrays)
        else:
            runner.execute(_read(*programs), *arrays)
