"""Several steps of decoding in one launch, for when a launch takes longer than a step."""

import jax
import jax.numpy as jnp

from specjax.drafters import Drafter
from specjax.models.decoder import Decoder
from specjax.runner.transfer import Results, pack
from specjax.step.state import DeviceState, gather
from specjax.step.step import accept, draft, forward
from specjax.step.types import Batch, Drafts, StepConfig, StepOutput

type _Progress = tuple[jax.Array, list[jax.Array], DeviceState, jax.Array]


def loop(
    model: Decoder,
    drafter: Drafter,
    state: DeviceState,
    batch: Batch,
    *,
    config: StepConfig,
    max_repeats: int,
) -> tuple[DeviceState, *tuple[Results, ...]]:
    """Runs `batch.repeats` steps, or until all are done. The results are zero-padded by steps.

    They are the loop's own buffers. XLA would keep temporary values in one that is written later,
    and then many kernels of the CUDA graph would need its new address at each launch.
    """

    @jax.jit
    def step(
        model: Decoder, drafter: Drafter, state: DeviceState
    ) -> tuple[DeviceState, StepOutput]:
        trees = Drafts.roots(len(batch.slots), 1)
        trees = draft(model, drafter, state, batch, config) if config.drafts else trees
        forwarded = forward(model, drafter, state, batch, trees, config)
        return accept(model, drafter, state, forwarded, None, config)

    # XLA's CUDA graphs read a loop's condition out of order unless the condition function computes
    # it: a loop on a flag from the body runs too often, or never.
    def cond(progress: _Progress) -> jax.Array:
        count, _, _, finished = progress
        return (count < batch.repeats) & ~finished

    def body(progress: _Progress) -> _Progress:
        count, words, state, _ = progress
        state, output = step(model, drafter, state)
        words = [x.at[count].set(pack(new)) for x, new in zip(words, output, strict=True)]
        return count + 1, words, state, output.accepted.done.all()

    types = step.eval_shape(model, drafter, state)[1]
    zeros = [jnp.zeros((max_repeats, jax.eval_shape(pack, x).size), jnp.int32) for x in types]
    # The launch before may have finished every request. An empty batch runs once, to warm up.
    finished = gather(state, batch.slots).done.all() & (batch.slots[0] < state.layout.slots)
    _, words, state, _ = jax.lax.while_loop(cond, body, (jnp.int32(0), zeros, state, finished))
    return state, *map(Results, words, types)
