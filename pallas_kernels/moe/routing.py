"""An MoE router's choice of experts, in plain JAX. This defines the answer."""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_kernels.common.ordered import ordered_sum, unfused_multiply
from pallas_kernels.common.top_k import best

NORMALIZING_EPS = 1e-20


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoutingRule:
    top: int  # The number of experts that each token is routed to.
    sigmoid: bool = False  # Sigmoid scores, with a bias used only for selection. Else softmax.
    groups: int = 1  # Group-limited routing: a token's experts come from its best `top_groups`.
    top_groups: int = 1
    normalized: bool = True  # A token's routing weights add up to `scale`.
    scale: float = 1.0
    logit_scale: float = 1.0  # Multiplies the router's logits.


def _scores(logits: jax.Array, rule: RoutingRule) -> jax.Array:
    if rule.logit_scale != 1:
        logits = unfused_multiply(logits, rule.logit_scale)
    if rule.sigmoid:
        return jax.nn.sigmoid(logits)
    powers = jnp.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / ordered_sum(powers)[:, None]


def routing_weights(logits: jax.Array, chosen: jax.Array, rule: RoutingRule) -> jax.Array:
    shares = jnp.take_along_axis(_scores(logits, rule), chosen, axis=1)
    if rule.normalized:
        shares /= ordered_sum(shares)[:, None] + NORMALIZING_EPS
    return shares * rule.scale


def route(
    logits: jax.Array, bias: jax.Array | None, real_rows: jax.Array | int, *, rule: RoutingRule
) -> tuple[jax.Array, jax.Array]:
    """float32 [rows, experts] -> each row's routing weights and experts, both [rows, top].

    The best expert comes first, and of equals the lowest. Rows from `real_rows` on are padding, and
    choose -1.
    """
    biased = _scores(logits, rule)
    if bias is not None:
        biased += bias
    if rule.top_groups < rule.groups:
        grouped = biased.reshape(len(logits), rule.groups, -1)
        _, kept = best(ordered_sum(best(grouped, 2)[0]), rule.top_groups)
        is_kept = (kept[..., None] == jnp.arange(rule.groups)).any(axis=1)
        biased = jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(logits.shape)
    _, chosen = best(biased, rule.top)
    is_real = jnp.arange(len(logits))[:, None] < real_rows
    return routing_weights(logits, chosen, rule), jnp.where(is_real, chosen, -1)
