import re
import runpy
import sys

import pytest

from tests.support.engines import FIXTURES, TINY
from tests.support.updates import compiled_functions

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "model",
    [
        TINY,
        pytest.param(
            "HuggingFaceTB/SmolLM2-135M-Instruct", marks=[pytest.mark.hub, pytest.mark.large]
        ),
    ],
    ids=["tiny", "smollm2"],
)
def test_the_first_update_of_every_step_is_exactly_on_policy(model, capsys, monkeypatch):
    flags = "--steps 3 --prompts 1 --samples 2 --new-tokens 6 --learning-rate 1e-4"
    monkeypatch.setattr(sys, "argv", ["grpo.py", "--model-path", str(model), *flags.split()])
    with compiled_functions() as names:
        runpy.run_path(str(FIXTURES.parents[1] / "examples/grpo.py"))
    assert names.count("jit(update)") == 2  # Lowered once, and compiled once.
    steps = re.findall(r"by update (\S+) (\S+),", capsys.readouterr().out)
    assert [first for first, _ in steps] == ["0"] * 3
    assert all(float(second) > 0 for _, second in steps)  # The policy did move.
