"""The state that a killed run resumes from."""

import dataclasses
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from specjax import InputError


@dataclasses.dataclass
class Progress:
    steps: int = 0
    share: float = 0.0  # Of the schedule.
    seconds: float = 0.0  # Spent by the command, in all its runs.
    answers: str | None = None  # A digest of those that the last step drew from.
    commands: tuple[str, ...] = ()  # That made the answers and took the steps, in all runs.


class Checkpoints:
    """Keeps the newest. `settings` are the drafter's, and must be those of any earlier run."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._folder = folder
        # More answers may make another token the rarest, and weights adapt to that at once.
        self._settings = {key: value for key, value in settings.items() if key != "mask_token_id"}
        options = ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        try:
            self._manager = ocp.CheckpointManager(folder.resolve(), options=options)
        except OSError as error:
            raise InputError(str(folder), f"can't be written: {error.strerror}") from error
        self.progress = Progress()
        if self._manager.latest_step() is not None:
            facts = self._read(facts=ocp.args.JsonRestore()).facts
            for key in sorted(self._settings.keys() | facts["settings"].keys()):
                if (theirs := facts["settings"].get(key)) != self._settings.get(key):
                    problem = f"holds a run of another drafter, whose {key} is {theirs}"
                    raise InputError(str(folder), f"{problem}; choose another --output")
            self.progress = Progress(**facts["progress"])

    def save(self, arrays: Any, progress: Progress) -> None:
        """Returns once the arrays are on the host."""
        facts = {"settings": self._settings, "progress": dataclasses.asdict(progress)}
        items = {"arrays": ocp.args.StandardSave(arrays), "facts": ocp.args.JsonSave(facts)}
        self._manager.save(progress.steps, args=ocp.args.Composite(**items))

    def restore(self, like: Any) -> Any:
        return self._read(arrays=ocp.args.StandardRestore(like)).arrays

    def close(self) -> None:
        """Waits for the last save."""
        self._manager.close()

    def _read(self, **item: Any) -> Any:
        try:
            step = self._manager.latest_step()
            return self._manager.restore(step, args=ocp.args.Composite(**item))
        except Exception as error:  # Orbax lets TensorStore's and the system's errors through.
            problem = f"can't be resumed from ({type(error).__name__}); delete it to start anew"
            raise InputError(str(self._folder), problem) from error
