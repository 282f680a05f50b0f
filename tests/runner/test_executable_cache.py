"""A server's start: steps that compile workers lower, and that are cached for a later start."""

import sys

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

import pallas_kernels
from specjax import EngineError, NgramDrafter, SamplingParams
from specjax.parallel.collectives import on_mesh
from specjax.runner.compile import executable_cache, mosaic_kernels, workers
from specjax.runner.model_runner import ModelRunner
from specjax.runner.signature import Program, StepSignature, programs_of
from specjax.scheduler.buckets import Bucket
from tests.engine.test_steady_state import SETUPS
from tests.support.engines import EOS, TINY, VOCAB, assert_lean, on_core, random_prompt, tiny_engine

FEW_STEPS = {"max_running_requests": 1, "disable_adaptive_width": True, "chunked_prefill_size": 32}
FITS_HOPPER = {
    "path": "qwen3-8b",
    "load_format": "dummy",
    "tokenizer_path": TINY,
    "dtype": "bfloat16",
    "json_model_override_args": {
        "num_hidden_layers": 2,
        "hidden_size": 128,
        "vocab_size": VOCAB,
        "eos_token_id": EOS,
    },
}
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
    programs, lower = [], StepSignature.lower

    def counted(self, program, exported):
        programs.extend([] if exported else [program])
        return lower(self, program, exported)

    monkeypatch.setattr(StepSignature, "lower", counted)
    return programs


@pytest.fixture
def helped(monkeypatch):
    """Compile workers for the reference kernels, whose steps a CPU can run."""
    monkeypatch.setitem(workers._PLATFORMS, "reference", jax.export.default_export_platform())
    monkeypatch.setattr(workers, "_cores", lambda: 4)
    monkeypatch.setattr(workers, "_LEAST_EFFORT", 0)


def answers(reuse=True, params=PARAMS, **options):
    with tiny_engine(**FEW_STEPS | options) as engine:
        engine.warm_up(reuse=reuse)
        results = engine.generate([random_prompt(0, 40), "a"], params)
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
    assert len(files) == 3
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
    assert all(tokens for tokens, *_ in answers(speculative_algorithm="NONE"))
    assert "can't be kept" in caplog.text


def test_whatever_changes_a_step_changes_its_cache_folder(monkeypatch):
    folders = []
    monkeypatch.setattr(
        executable_cache.ExecutableCache, "load", lambda self, _: folders.append(self.folder)
    )
    monkeypatch.setattr(ModelRunner, "_compile", lambda *_: None)
    monkeypatch.setattr(ModelRunner, "warm_up", lambda *_: None)

    def folder(**changes):
        folders.clear()
        with tiny_engine(**FEW_STEPS | changes) as engine:
            engine.warm_up(reuse=True)
        return folders[0] if folders else None

    changes = [
        {},
        {"force_single_token_verify": True},
        {"chunked_prefill_size": 64},
        {"disable_adaptive_width": False},
        {"speculative_num_draft_tokens": 3},
        {"kernels": "reference"},
        {"quantization": "fp8"},
        {"page_size": 32},
        {"num_continuous_decode_steps": 2},
        {"tp_size": 2},
        {"json_model_override_args": {"rms_norm_eps": 0.01}},
    ]
    found = [folder(**x) for x in changes]
    assert folder() == found[0]
    monkeypatch.setattr(executable_cache, "_sources", lambda: "another release")
    assert len({*found, folder()} - {None}) == len(changes) + 1
    assert folder(drafter=NgramDrafter(4)) is None


@pytest.mark.usefixtures("helped")
def test_steps_from_workers_give_the_same_bits(traced, monkeypatch):
    options = SETUPS["dspark tree"] | {"kernels": "reference", "tp_size": 2}
    options |= {"max_total_tokens": 2**17}
    found = answers(**options)
    assert traced == []
    with tiny_engine(**FEW_STEPS | options) as engine:
        engine.warm_up(reuse=True)
        assert_lean(engine)
    monkeypatch.setattr(workers, "_cores", lambda: 1)
    assert found == answers(reuse=False, **options)


@pytest.fixture
def uncompiled(monkeypatch):
    """Programs are lowered, and then the engine fails."""

    def only_lower(lowerings, *_):
        for lower in lowerings.values():
            lower()
        raise RuntimeError(f"lowered {len(lowerings)}")

    monkeypatch.setattr("specjax.runner.model_runner.compile_all", only_lower)


class Own(NgramDrafter):
    pass


@pytest.mark.usefixtures("helped", "uncompiled")
@pytest.mark.parametrize("code", ["built in", "patched", "own drafter"])
def test_a_first_request_has_workers_lower_only_the_code_that_they_share(
    code, traced, monkeypatch, caplog
):
    monkeypatch.setattr(workers, "_shares", lambda programs, _: [programs])
    if code == "patched":
        monkeypatch.setattr("specjax.step.verify.logit_tile", lambda model, rows, _: rows)
    own = {"drafter": Own(4)} if code == "own drafter" else {}
    with (
        tiny_engine(kernels="reference", **FEW_STEPS | own) as engine,
        pytest.raises(EngineError, match="lowered 3"),
    ):
        engine.generate(["a"], PARAMS[0])
    assert len(traced) == (0 if code == "built in" else 3)
    assert caplog.text.count("A helper") == (code == "patched")
    assert ("specjax.step.verify.logit_tile" in caplog.text) == (code == "patched")


def replace_python(monkeypatch, file, script):
    if script:
        file.write_text(f"#!/bin/sh\n{script}\n")
        file.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(file))


@pytest.mark.usefixtures("helped", "uncompiled")
@pytest.mark.parametrize(
    ("script", "warning"),
    [("echo Killed >&2; exit 3", "status 3, so this takes longer:\nKilled"), (None, "can't start")],
)
def test_a_worker_that_fails_only_warns(script, warning, tmp_path, traced, monkeypatch, caplog):
    replace_python(monkeypatch, tmp_path / "python", script)
    with (
        tiny_engine(kernels="reference", **FEW_STEPS) as engine,
        pytest.raises(RuntimeError, match="lowered 3"),
    ):
        engine.warm_up(reuse=True)
    assert len(traced) == 3
    assert warning in caplog.text


@pytest.mark.usefixtures("helped")
def test_ctrl_c_leaves_no_steps_to_lower_here(tmp_path, traced, monkeypatch):
    # A shell may have been started with the signal ignored.
    interrupt = "import signal as s; s.signal(s.SIGINT, s.SIG_DFL); s.raise_signal(s.SIGINT)"
    replace_python(monkeypatch, tmp_path / "python", f"exec '{sys.executable}' -c '{interrupt}'")
    with pytest.raises(EngineError, match="interrupted"):
        answers(kernels="reference")
    assert traced == []


@pytest.mark.slow
@pytest.mark.usefixtures("helped")
def test_workers_lower_deepseek_and_its_head_for_a_mesh(caplog):
    options = SETUPS["deepseek v3.2, its own head, on a mesh"]
    with tiny_engine(kernels="reference", **options) as engine:
        signature = on_core(engine, lambda core: core.runner.signature)
    with workers.exporting(signature, programs_of(Bucket(8, 1))) as exports:
        assert all(export() for export in exports.values()), caplog.text


@pytest.mark.usefixtures("helped")
def test_workers_lower_the_hopper_kernels_for_a_mesh(caplog):
    with tiny_engine(tp_size=2, **FITS_HOPPER) as engine:
        signature = on_core(engine, lambda core: core.runner.signature)
    signature.model.kernels = on_mesh(pallas_kernels.hopper(), signature.model.mesh)
    with workers.exporting(signature, [Program("loop", 8, 1), Program("forward", 32)]) as exports:
        found = [export() for export in exports.values()]
    assert all(found), caplog.text
    for exported in found:
        module = jax.export.deserialize(exported.module)
        assert (module.platforms, module.nr_devices) == (("cuda",), 2)
        # Each kernel can be compiled ahead of the program, and is then found by its hash.
        assert exported.kernels
        assert set(mosaic_kernels._HASH.findall(module.mlir_module())) == set(exported.kernels)
        assert {jax.export.deserialize(x).nr_devices for x in exported.kernels.values()} == {1}


@pytest.mark.gpu
@pytest.mark.usefixtures("helped")
def test_on_hopper_steps_from_workers_and_from_the_cache_give_the_same_bits(traced, monkeypatch):
    options = FITS_HOPPER | {"params": PARAMS[0]}  # A grammar would need llguidance.
    helped, stored = answers(**options), answers(**options)
    assert traced == []
    monkeypatch.setattr(workers, "_cores", lambda: 1)
    assert helped == stored == answers(reuse=False, **options)
    assert all(tokens for tokens, *_ in stored)


def test_every_program_goes_to_one_worker_and_their_shares_are_even():
    buckets = [Bucket(2**i, 2, loops) for i in range(7) for loops in (False, True)]
    programs = list(dict.fromkeys(x for bucket in buckets for x in programs_of(bucket)))
    for cores in (1, 3, 16):
        shares = workers._shares(programs, cores)
        assert 0 < len(shares) <= cores
        efforts = [workers._effort(share) for share in shares]
        assert max(efforts) <= workers._effort(programs) / cores + 10
        assert cores > 3 or sum(efforts) < 0.75 * sum(workers._effort([x]) for x in programs)
        assert sorted((p for share in shares for p in share), key=programs.index) == programs
