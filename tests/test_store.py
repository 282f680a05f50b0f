"""Compiled steps that are kept for a later start."""

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from specjax import NgramDrafter, SamplingParams
from specjax.engine import store
from specjax.engine.runner import Runner
from tests.support import random_prompt, tiny_engine

FEW_STEPS = {"max_running_requests": 1, "disable_adaptive_width": True, "chunked_prefill_size": 32}
PARAMS = [
    SamplingParams(max_new_tokens=12, seed=1, top_p=0.9, logprobs=True, prompt_logprobs=True),
    SamplingParams(max_new_tokens=12, seed=2, regex="[a-e]{9}"),
]


@pytest.fixture(autouse=True)
def cache(tmp_path):
    before = jax.config.jax_compilation_cache_dir
    compilation_cache.set_cache_dir(str(tmp_path))
    compilation_cache.reset_cache()
    yield tmp_path
    compilation_cache.set_cache_dir(before)
    compilation_cache.reset_cache()


@pytest.fixture
def traced(monkeypatch):
    programs, lower = [], Runner._lower
    monkeypatch.setattr(Runner, "_lower", lambda self, p: programs.append(p) or lower(self, p))
    return programs


def answers(reuse=True):
    with tiny_engine(**FEW_STEPS) as engine:
        engine.warm_up(reuse=reuse)
        results = engine.generate([random_prompt(0, 40), "a"], PARAMS)
    return [
        (x.token_ids, x.logprobs, x.prompt_logprobs and x.prompt_logprobs.logprobs) for x in results
    ]


def test_a_later_start_traces_only_what_is_damaged(cache, traced, caplog):
    expected = answers(reuse=False)  # Fills JAX's cache, whose executables mustn't be kept.
    assert answers() == expected
    traced.clear()
    assert answers() == expected
    assert traced == []

    files = sorted(cache.glob("steps/*/*"))
    assert len(files) == 4
    data = bytearray(files[0].read_bytes())
    data[len(data) // 2] ^= 1
    files[0].write_bytes(data)
    assert answers() == expected
    assert len(traced) == 1
    assert f"{files[0]} can't be used" in caplog.text
    assert answers() == expected
    assert len(traced) == 1
    assert jax.config.jax_enable_compilation_cache


def test_a_folder_that_cannot_be_written_only_warns(cache, caplog):
    (cache / "steps").write_text("")
    assert all(tokens for tokens, *_ in answers())
    assert "can't be kept" in caplog.text


def test_whatever_changes_a_step_changes_its_store(monkeypatch):
    folders = []
    monkeypatch.setattr(store.Store, "load", lambda self, _: folders.append(self.folder))
    monkeypatch.setattr(store.Store, "save", lambda *_: None)
    monkeypatch.setattr(
        Runner,
        "prepare",
        lambda self, programs: [
            kept.update(dict.fromkeys(programs)) for kept in (self.executables, self._results)
        ],
    )

    def folder(**changes):
        folders.clear()
        with tiny_engine(**FEW_STEPS | changes) as engine:
            engine.warm_up(reuse=True)
        return folders[0] if folders else None

    changes = [
        {},
        {"force_single_token_verify": True},
        {"chunked_prefill_size": 64},
        {"speculative_num_draft_tokens": 3},
        {"kernels": "reference"},
        {"quantization": "fp8"},
        {"page_size": 32},
        {"tp_size": 2},
        {"json_model_override_args": {"rms_norm_eps": 0.01}},
    ]
    found = [folder(**x) for x in changes]
    assert folder() == found[0]
    monkeypatch.setattr(store, "_sources", lambda: "another release")
    assert len({*found, folder()} - {None}) == len(changes) + 1
    assert folder(drafter=NgramDrafter(4)) is None
