"""Prints a command's findings: a table for people, or JSON that records the circumstances too."""

import argparse
import dataclasses
import json
import platform
from collections.abc import Mapping, Sequence
from typing import Any

import flax
import jax
import jaxlib.version
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

import specjax


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    headings: Mapping[str, str]  # The table's columns: a key of the rows, and its heading.
    rows: Sequence[Mapping[str, Any]]
    notes: Sequence[str] = ()
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Top-level JSON entries.
    failed: bool = False


def engine_facts(engine: specjax.Engine) -> dict[str, Any]:
    return {
        "kernels": engine.model.kernels.name,
        "dtype": engine.model.dtype.name,
        "quantization": engine.options.quantization,
        "fp8_cache": engine.model.config.fp8_cache,
        "random_weights": engine.options.load_format == "dummy",
        "drafter": type(engine.drafter).__name__,
        "nodes": engine.drafter.num_nodes,
    }


def _cell(value: object) -> Text:
    """Plain text: nothing in it is read as markup."""
    if isinstance(value, float):
        return Text(f"{value:.3f}" if abs(value) < 10 else f"{value:.1f}")
    return Text("" if value is None else str(value))


def show(report: Report, args: argparse.Namespace) -> None:
    # A client mustn't claim the GPU that its server is using.
    device = report.facts.get("device") or jax.devices()[0].device_kind
    if args.json:
        versions = {
            "specjax": specjax.__version__,
            "python": platform.python_version(),
            "jax": jax.__version__,
            "jaxlib": jaxlib.version.__version__,
            "flax": flax.__version__,
        }
        settings = {
            k: v
            for k, v in vars(args).items()
            if v is not None and k not in ("run", "json", "api_key")
        }
        circumstances = {"device": device, "versions": versions, "settings": settings}
        print(json.dumps({**circumstances, **report.facts, "results": report.rows}))
        return
    if report.headings:
        _print_table(report)
    random = ", random weights" if report.facts.get("random_weights") else ""
    print(*report.notes, f"Device: {device}{random}.", sep="\n")


def _print_table(report: Report) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for i, (key, heading) in enumerate(report.headings.items()):
        words = not i or any(isinstance(row.get(key), str) for row in report.rows)
        table.add_column(heading, justify="left" if words else "right")
    for row in report.rows:
        table.add_row(*(_cell(row.get(key)) for key in report.headings))
    console = Console()
    (console if console.is_terminal else Console(width=140)).print(table)
