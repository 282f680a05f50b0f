"""The doctor passes a healthy set-up, and names each fault that is planted in one."""

import argparse
import contextlib
import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pallas_kernels
from pallas_kernels import REFERENCE
from specjax.cli import main
from specjax.engine import replicas
from specjax.eval.doctor import acceptance, command, cost
from specjax.eval.doctor.setup import Sample, Setup
from specjax.loading import weights
from specjax.loading.drafters.config import DraftCheckpoint
from specjax.runner.model_runner import ModelRunner
from specjax.step import step
from tests.kernels.cpu_builds import cpu_kernels
from tests.support.engines import FIXTURES, TINY, copy_of

TRAINED = FIXTURES / "trained"
FLAGS = ["--model-path", TINY, "--dtype", "float32", "--max-running-requests", 1]
FLAGS += ["--chunked-prefill-size", 64, "--max-new-tokens", 32, "--context-length", 128]
LEARNED = ["--speculative-draft-model-path", TRAINED, "--prompts", TRAINED / "prompts.txt"]
SMALL_POOL = ["--context-length", 256, "--max-total-tokens", 96, "--page-size", 16]


def examine(capsys, *flags):
    """The findings by check, and those that are faults."""
    status = main(["eval", "doctor", *map(str, [*FLAGS, *flags]), "--json"])
    found = {row["check"]: row for row in json.loads(capsys.readouterr().out)["results"]}
    faults = {check: row for check, row in found.items() if row["verdict"] == "fault"}
    assert status == bool(faults)
    return found, faults


def set_up(*flags):
    command.add_arguments(parser := argparse.ArgumentParser())
    return contextlib.closing(Setup(parser.parse_args(map(str, [*FLAGS, *flags]))))


def use_kernels(monkeypatch, **operations):
    kernels = dataclasses.replace(REFERENCE, name="planted", **operations)
    monkeypatch.setattr(
        pallas_kernels, "select", lambda x, *_: kernels if x == "auto" else REFERENCE
    )


@pytest.mark.slow
def test_a_healthy_set_up_passes(capsys):
    flags = "--quantization", "fp8", "--kv-cache-dtype", "fp8", "--max-running-requests", 2
    probes = "kernels", "quantization", "identity", "cache", "acceptance", "steady"
    found, faults = examine(capsys, *LEARNED, *flags, "--probes", *probes)
    assert not faults
    passed = {check for check, row in found.items() if row["verdict"] == "ok"}
    assert passed >= {"identity", "penalties", "quantized products", "quantized weights"}
    assert passed >= {"FP8 cache", "acceptance", "drafter's layers", "acceptance by batch size"}
    assert passed >= {"compiles", "host waits"}
    assert found.keys() >= {"acceptance by context length"}
    assert found.keys() >= {"acceptance by quantization", "acceptance by FP8 cache"}


@pytest.mark.slow
def test_a_recurrent_layers_padding_and_state_are_no_faults(capsys):
    flags = "--model-path", FIXTURES / "qwen3_5", "--speculative-algorithm", "NONE"
    flags += "--kv-cache-dtype", "fp8", "--probes", "kernels", "cache"
    found, faults = examine(capsys, *flags)
    assert not faults
    assert {found[x]["verdict"] for x in ("kernel delta", "kernel replay", "FP8 cache")} == {"ok"}


@pytest.mark.slow
def test_the_promise_is_tested_through_preemption_and_the_prefix_cache(capsys):
    cpu_kernels()
    found, _ = examine(capsys, "--probes", "promise")
    assert found["promise"]["verdict"] == "ok"
    assert min(found["promise"]["details"].values()) > 0


@pytest.mark.slow
@pytest.mark.parametrize(("promised", "verdict"), [(True, "fault"), (False, "warning")])
def test_a_matmul_whose_rounding_goes_by_its_rows(promised, verdict, capsys, monkeypatch):
    def matmul(x, *rest, **options):
        return REFERENCE.matmul(x, *rest, **options) * (1 + 2**-22 * (len(x) > 1))

    use_kernels(monkeypatch, matmul=matmul, row_invariant=promised)
    found, _ = examine(capsys, "--probes", "promise")
    assert found["promise"]["verdict"] == verdict
    assert ("with chunks and draft trees" in found["promise"]["summary"]) == promised


@pytest.mark.slow
def test_a_prefix_short_by_the_draft_count(capsys, monkeypatch):
    def attention(qkv, rotary, past, plan, *rest, **options):
        batch = plan.batch
        drafts = jnp.where(batch.is_tree, jnp.maximum(batch.sizes - 1, 0), 0)
        short = dataclasses.replace(batch, lengths=jnp.maximum(batch.lengths - drafts, 0))
        plan = dataclasses.replace(plan, batch=short)
        return REFERENCE.attention(qkv, rotary, past, plan, *rest, **options)

    use_kernels(monkeypatch, attention=attention)
    _, faults = examine(capsys, "--probes", "identity", "kernels")
    assert faults.keys() == {"identity", "kernel attention"}
    assert "prefix short by 3 tokens, the draft count" in faults["identity"]["cause"]
    assert "at a margin of" in faults["identity"]["summary"]


def as_ue8m0(weight, *_):
    """Keeps the exponent of each FP32 scale, and drops the rest."""
    exponents = (jax.lax.bitcast_convert_type(weight.scales, jnp.uint32) >> 23).astype(jnp.uint8)
    return dataclasses.replace(weight, scales=exponents.view(jnp.float8_e8m0fnu))


def test_fp32_scales_that_a_kernel_reads_as_ue8m0(capsys, monkeypatch):
    flags = "--probes", "quantization", "--model-path", FIXTURES / "quantized/block_fp8"
    assert examine(capsys, *flags)[0]["quantized products"]["verdict"] == "ok"
    use_kernels(monkeypatch, prepare=as_ue8m0)
    _, faults = examine(capsys, *flags)
    assert "FP32 scales are read as UE8M0" in faults["quantized products"]["cause"]


@pytest.mark.slow
def test_fp32_scales_that_loading_turns_into_ue8m0(capsys, monkeypatch):
    real = weights.quantize_checked
    monkeypatch.setattr(weights, "quantize_checked", lambda *args: as_ue8m0(real(*args)))
    _, faults = examine(capsys, "--probes", "quantization", "--quantization", "fp8")
    assert "FP32 scales are read as UE8M0" in faults["quantized weights"]["cause"]


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_sharding_is_varied_and_each_devices_kernels_are_checked(capsys):
    flags = "--speculative-draft-model-path", TINY, "--speculative-num-steps", 1, "--tp", 2
    found, faults = examine(capsys, *flags, *SMALL_POOL, "--probes", "kernels", "acceptance")
    assert not faults
    lengths = found["acceptance by sharding"]["details"]["accept_lengths"]
    assert lengths == pytest.approx([2, 2], abs=0.1)  # The model drafts for itself.
    assert found["kernel attention"]["verdict"] == "ok"


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_with_replicas_the_one_that_runs_is_watched(capsys, monkeypatch):
    monkeypatch.setattr(replicas, "hash", lambda _: 1, raising=False)  # Prompts prefer the second.
    found, faults = examine(capsys, "--dp", 2, *SMALL_POOL, "--probes", "steady")
    assert not faults
    assert found["compiles"]["verdict"] == "ok"
    assert int(found["host waits"]["summary"].split()[2]) >= 48 // 4  # Tokens, over a tree's.


def test_the_tree_that_gains_most_for_its_cost_is_advised(monkeypatch):
    def sample(_, engine):
        nodes = engine.drafter.num_nodes
        tokens = {1: 1, 2: 2, 4: 3, 8: 5, 16: 6}[nodes]
        return Sample([tokens], seconds=1 + (nodes - 1) / 7)

    monkeypatch.setattr(Setup, "sample", sample)
    with set_up() as setup:
        round_cost, width = cost.probe(setup)
    assert round_cost.details["break_even"] == pytest.approx(10 / 7)
    assert (width.verdict, width.advice) == ("warning", "--speculative-num-draft-tokens 8")


@pytest.mark.slow
def test_a_drafter_fed_the_wrong_layers(capsys, monkeypatch):
    # As if the config counted layers' inputs, not their outputs.
    real = DraftCheckpoint._aux_layers
    monkeypatch.setattr(
        DraftCheckpoint, "_aux_layers", lambda *args: tuple(x - 1 for x in real(*args))
    )
    _, faults = examine(capsys, *LEARNED, "--probes", "acceptance")
    cause = faults["drafter's layers"]["cause"]
    assert "fed the wrong layers, and seems to have been trained on [1, 2]" in cause


@pytest.mark.slow
def test_copying_does_not_count_for_a_drafter_that_guesses_next_to_nothing(capsys, tmp_path):
    (unseen := tmp_path / "prompts.txt").write_text("a b a b a b a b\nla la la la la la la la")
    flags = "--speculative-draft-model-path", TRAINED, "--speculative-num-draft-tokens", 8
    flags += "--max-new-tokens", 64, "--prompts", unseen
    with set_up(*flags) as setup:
        found = vars(next(acceptance.probe(setup)))
    assert found["verdict"] == "fault"
    assert found["details"]["accept_length"] < 1.1 < found["details"]["with_copying"]
    flags = *FLAGS, *flags, "--disable-adaptive-width", "--json"
    assert main(["eval", "accept", *map(str, flags)]) == 0
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert row["drafter_accept_length"] == pytest.approx(found["details"]["accept_length"])
    assert row["accept_length"] == pytest.approx(found["details"]["with_copying"])


@pytest.mark.slow
def test_discarded_tokens_counted_in_penalties(capsys, monkeypatch):
    def commit(model, drafter, state, forwarded, accepted, config):
        state = real(model, drafter, state, forwarded, accepted, config)
        drafts = forwarded.drafts
        node = jnp.arange(drafts.tokens.shape[1])
        path = accepted.rows - accepted.starts[:-1, None]
        discarded = drafts.valid & (node > 0) & ~(path[..., None] == node).any(axis=1)
        sampling = state.slots.sampling
        counts = sampling.counts.at[forwarded.batch.slots[:, None], drafts.tokens].add(discarded)
        sampling = dataclasses.replace(sampling, counts=counts)
        return dataclasses.replace(state, slots=dataclasses.replace(state.slots, sampling=sampling))

    real = step.commit
    monkeypatch.setattr(step, "commit", commit)
    _, faults = examine(capsys, "--probes", "identity")
    assert faults.keys() == {"identity", "penalties"}
    assert faults["identity"]["summary"].startswith("penalized")
    assert {x["cause"] for x in faults.values()} == {
        "discarded tokens are counted in the penalties"
    }


def test_a_host_wait_in_the_round(capsys, monkeypatch):
    def launch_after_reading_lengths(self, *args):
        np.asarray(self.state.slots.length)
        return real(self, *args)

    real = ModelRunner.launch
    monkeypatch.setattr(ModelRunner, "launch", launch_after_reading_lengths)
    assert main(["eval", "doctor", *map(str, FLAGS), "--probes", "steady"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("ok       Compiles")
    assert lines[1].startswith("FAULT    Host waits")
    assert "a host wait in the round, at eval/test_doctor.py" in lines[2]
    assert "in launch_after_reading_lengths" in lines[2]


@pytest.mark.slow
def test_a_compile_in_steady_state_and_a_cache_that_clips(capsys, monkeypatch, tmp_path):
    def admit(self, requests):
        for request in requests.values():
            jax.jit(lambda size=request.num_prefill_tokens: jnp.zeros(size))()
        real(self, requests)

    real, folder = ModelRunner.admit, copy_of("qwen3", tmp_path)
    monkeypatch.setattr(ModelRunner, "admit", admit)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.self_attn.v_scale"] = np.array(1e-4, np.float32)
    save_file(tensors, folder / "model.safetensors")
    flags = "--model-path", folder, "--kv-cache-dtype", "fp8", "--probes", "cache", "steady"
    _, faults = examine(capsys, *flags)
    assert faults.keys() == {"FP8 cache", "compiles"}
    assert "of layer 1's values were clipped" in faults["FP8 cache"]["summary"]
