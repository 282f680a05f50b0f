"""Multi-host serving: node 0's runner broadcasts its calls, and the other nodes replay them."""

import contextlib
import functools
import json
import logging
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from specjax.engine.assembly import load, new_core
from specjax.engine.replicas import Replicas
from specjax.engine.residence import Residence, SharedWeights
from specjax.errors import EngineError, InputError
from specjax.loading.drafters.build import build_drafter
from specjax.loading.drafters.bundled import target_fingerprint
from specjax.models.decoder import Decoder
from specjax.options import EngineOptions
from specjax.parallel.device_memory import weight_bytes
from specjax.runner.channel import Channel
from specjax.runner.model_runner import ModelRunner
from specjax.runner.signature import Program

logger = logging.getLogger(__name__)

# Options that a node doesn't take from node 0. Each host may keep its files elsewhere.
_PER_NODE_OPTIONS = (
    "node_rank",
    "dist_init_addr",
    "model_path",
    "tokenizer_path",
    "speculative_draft_model_path",
)


def lead(options: EngineOptions) -> Channel:
    channel = Channel(options)
    channel.send(vars(options))
    return channel


def _identity(model: Decoder) -> str:
    return f"Loaded {model.config}, {target_fingerprint(model)}, {weight_bytes(model)}"


def check_followers(channel: Channel, model: Decoder) -> None:
    """Waits until the other nodes have loaded the same model."""
    ours = _identity(model)
    for rank, report in channel.reports().items():
        if report != ours:
            channel.close()
            problem = (
                "it holds another model than node 0" if report.startswith("Loaded") else report
            )
            raise InputError(f"node {rank}", problem)
    channel.send("agreed")


class Leader(ModelRunner):
    def __init__(self, channel: Channel, *args: Any) -> None:
        super().__init__(*args)
        self._channel = channel

    def prepare(self, programs: Iterable[Program]) -> None:
        if missing := [program for program in programs if program not in self.executables]:
            self._channel.send(["prepare", *missing])
            super().prepare(missing)

    def fill(self, *arrays: np.ndarray) -> None:
        self._channel.send(["fill"], arrays)
        super().fill(*arrays)

    def execute(self, program: Program, sent: np.ndarray | None = None) -> list[jax.Array]:
        self._channel.send(["execute", program], [] if sent is None else [sent])
        return super().execute(program, sent)


def follow(model_path: str | os.PathLike[str], **options: Any) -> None:
    """Runs a node other than 0, until node 0's `Engine` closes.

    It takes `Engine`'s options, but uses node 0's for all except its rank, address and paths.
    """
    options["model_path"] = model_path
    own = EngineOptions(**options)
    if own.node_rank == 0:
        raise InputError("node_rank", "must be above 0, since node 0 runs the Engine")
    channel = Channel(own)
    if (given := channel.receive()[0]) is None:
        return
    kept = {name: getattr(own, name) or given[name] for name in _PER_NODE_OPTIONS}
    if own.model_path != given["model_path"]:  # A revision goes with its path.
        kept["revision"] = own.revision
    settings = EngineOptions(**given | kept | {"chat_template": None})
    try:
        # Only this node's own command may name code to run on it.
        name = settings.speculative_algorithm
        if settings.names_own_drafter and own.speculative_algorithm != name:
            raise InputError("speculative_algorithm", f"must be {name} on every node")
        (model,), tokenizer = load(settings)
    except InputError as error:
        logger.error("Node %d failed, and ends once node 0 has loaded: %s", own.node_rank, error)
        channel.report(str(error))
        channel.receive()  # Leaving first would make JAX abort node 0 before it says why.
        raise
    channel.report(_identity(model))
    if channel.receive()[0] is None:
        raise EngineError("node 0 failed to start, and its log says why")
    # From here on the nodes run collectives, so all must make the same calls in the same order.
    drafter = build_drafter(settings, model, tokenizer)
    core = new_core(settings, model, drafter, adapts=True)
    shared = SharedWeights([model], settings.model_path)
    residence = Residence(shared, settings, tokenizer, [drafter], Replicas([core]), True)
    del drafter  # An update may replace it.
    logger.info("Node %d is following node 0, with that node's options.", own.node_rank)
    with contextlib.closing(residence.replicas):
        _replay(channel, core.runner, residence)


def _replay(channel: Channel, runner: ModelRunner, residence: Residence) -> None:
    while (message := channel.receive())[0] is not None:
        (command, *fields), arrays = message
        if command == "prepare":
            runner.prepare([Program(*x) for x in fields])
        elif command == "fill":
            runner.fill(*arrays)
        elif command == "execute":
            runner.execute(Program(*fields[0]), *arrays)
        else:
            channel.report(_outcome(functools.partial(getattr(residence, command), *fields)))


def _outcome(call: Callable[[], object]) -> str:
    try:
        return json.dumps({"result": call()})
    except Exception as error:
        return json.dumps({"error": str(error), "is_input": isinstance(error, InputError)})


def on_every_node(channel: Channel, method: Callable[..., object], *args: Any) -> None:
    """Calls a method of `Residence` on all nodes, during a hold. Their results must agree."""
    channel.send([method.__name__, *args])
    try:
        ours = method(*args)
    finally:
        reports = channel.reports()
    for rank, report in reports.items():
        theirs = json.loads(report)
        if theirs.get("is_input"):
            raise InputError(f"node {rank}", theirs["error"])
        if "error" in theirs:
            raise EngineError(f"node {rank}: {theirs['error']}")
        if theirs["result"] != ours:
            raise InputError(f"node {rank}", "it found other weights than node 0")
