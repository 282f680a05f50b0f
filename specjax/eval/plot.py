"""The chart of `accept`. matplotlib is an extra, so it is imported only when it is asked for."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specjax.errors import InputError, check_choice


def check(file: str) -> None:
    """Refuses what `save` would, before the long work."""
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise InputError("plot", "needs matplotlib: pip install 'specjax[plot]'") from None
    path = Path(file).expanduser()
    check_choice("plot", path.suffix, (".png", ".svg", ".pdf"))
    if not path.parent.is_dir():
        raise InputError("plot", f"there is no folder {str(path.parent)!r}")


def save(file: str, rows: Sequence[Mapping[str, Any]]) -> None:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    # A category is the user's text, in which a dollar sign starts no formula.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(13, max(3.5, 1.2 + 0.3 * len(rows))), layout="constrained")
        lengths, speeds, depths = figure.subplots(1, 3)
        places, colors = range(len(rows)), matplotlib.color_sequences["tab20"]
        colors = colors[::2] + colors[1::2]
        for axes, key, title in (
            (lengths, "accept_length", "Tokens a round"),
            (speeds, "speed_up", "Speed-up over plain decoding"),
        ):
            axes.bar_label(axes.barh(places, [row[key] for row in rows], color=colors), fmt=" %.2f")
            axes.axvline(1, color="gray", linewidth=0.8)
            axes.margins(x=0.15)
            axes.set(title=title, yticks=[], ylim=(len(rows) - 0.4, -0.6))
        lengths.set_yticks(places, [row["category"] for row in rows])
        for i, row in enumerate(rows):
            shares = row["acceptance_by_depth"]
            depths.plot(range(1, len(shares) + 1), shares, ".-", color=colors[i % len(colors)])
        depths.set(title="Rounds that accept a draft at each depth", xlabel="Depth", ylim=(0, 1))
        depths.xaxis.set_major_locator(MaxNLocator(integer=True))
        depths.yaxis.set_major_formatter(PercentFormatter(1))
        try:
            figure.savefig(Path(file).expanduser(), dpi=120)
        except OSError as error:
            raise InputError("plot", f"{file} can't be written: {error.strerror}") from error
