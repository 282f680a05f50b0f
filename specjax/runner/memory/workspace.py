"""A bound on a step's temporary buffers, on one device. A test compares it with the compiler's."""

import math

from flax import nnx

from pallas_kernels import Quantized
from specjax.cache.kv_cache import PendingKV
from specjax.drafters import CacheLayout, Drafter, NgramDrafter, StandaloneDrafter
from specjax.drafters.learned import LearnedDrafter
from specjax.drafters.prompt_lookup import WithPromptLookup
from specjax.layers.attention import GQAConfig
from specjax.layers.deltanet import DeltaNetConfig
from specjax.layers.mla import MLAConfig
from specjax.layers.moe import MoE
from specjax.models.config import ModelConfig
from specjax.models.decoder import Decoder
from specjax.models.dflash import DFlashConfig
from specjax.parallel.device_memory import device_bytes
from specjax.scheduler.buckets import SHORT_ROWS, Buckets
from specjax.step.verify import logit_tile

_MIB = 2**20
# The float32 arrays as wide as the vocabulary that may exist at once, for each row of logits.
_SAMPLER_COPIES = 16
_DRAFTER_COPIES = 3


def _pending_bytes(model: Decoder, config: ModelConfig) -> int:
    """What all the layers would write for one row."""
    return device_bytes(PendingKV.types(config.caches, 1, model.dtype, model.mesh))


def _is_lean(model: Decoder) -> bool:
    """Whether the kernels gather keys and walk states themselves. The TPU's leave that to XLA."""
    return model.kernels.row_invariant and model.kernels.name != "tpu"


def _gqa_bytes(model: Decoder, mixer: GQAConfig, layout: CacheLayout, rows: int) -> int:
    heads = mixer.heads // model.mesh.size
    queries = 4 * heads * mixer.head_dim
    if not _is_lean(model):
        # Each request's last tile is padded. 16 tiles at a time have scores for 128 keys.
        tiled = 2 * rows + 17 * layout.slots
        at_once = min(tiled, 16 * max(16, -(-rows // layout.slots)))
        keys = 16 * 128 * 4 * 2 * max(1, mixer.kv_heads // model.mesh.size) * mixer.head_dim
        return (8 * rows + 4 * tiled) * queries + 4 * (keys + at_once * heads * 128 * 4)
    if model.device.platform == "cpu":
        return 8 * rows * queries
    from pallas_kernels.attention.hopper.schedule import PARTS_BYTES

    return 8 * rows * queries + PARTS_BYTES


def _mla_bytes(model: Decoder, mixer: MLAConfig, layout: CacheLayout, rows: int) -> int:
    heads = mixer.heads * mixer.dp_size // model.mesh.size
    width = mixer.cache.width
    indexer = mixer.indexer
    # Eight arrays like the queries. Only the tuned kernels leave them in the model's type.
    words = 2 * heads * width * (model.dtype.itemsize if _is_lean(model) else 4)
    words += 4 * indexer.heads * indexer.head_dim + 8 * indexer.top_k if indexer else 0
    if not _is_lean(model):  # Each row gathers 64 keys at a time, and scores them.
        words += 4 * 64 * (width + heads)
        words += 4 * 64 * (indexer.head_dim + indexer.heads) + 8 * indexer.top_k if indexer else 0
        return 4 * rows * words
    # Split-KV partials, until tiles of 64 rows fill the GPU, and the indexer's scores for one pass.
    parts = 54 + layout.context_length // 4096
    part_bytes = (2 if model.dtype.name == "bfloat16" else 4) * width
    partials = min(132 * 64, rows * heads + 64 * layout.slots) * parts * part_bytes
    scores = 2 * min(384 * _MIB, 4 * rows * layout.context_length) if indexer else 0
    return 4 * rows * words + partials + scores


def _delta_bytes(model: Decoder, mixer: DeltaNetConfig, layout: CacheLayout, rows: int) -> int:
    """For a layer's pass, or for the commit of all such layers."""
    heads = mixer.key_heads // model.mesh.size
    layers = model.config.caches.count(mixer.cache)
    words = (4 + 3 * mixer.taps) * rows * mixer.channels  # XLA's convolution gathers every tap.
    commit = 3 * layers * min(rows, layout.slots) * (mixer.taps - 1) * mixer.channels
    if not _is_lean(model):
        commit += 4 * layers * mixer.values * mixer.key_dim
    return 4 * heads * max(words, commit)


def _pass_bytes(model: Decoder, config: ModelConfig, layout: CacheLayout, rows: int) -> int:
    """While rows pass through the layers of `config`, with the kernels and the mesh of `model`."""
    devices = model.mesh.size
    width = config.width
    # One of these runs at a time.
    blocks = [4 * rows * 3 * config.mlp_width // devices]
    for x in config.mixers:
        if isinstance(x, MLAConfig):
            blocks.append(_mla_bytes(model, x, layout, rows))
        else:
            blocks.append(_gqa_bytes(model, x, layout, rows))
    blocks += (_delta_bytes(model, x, layout, rows) for x in config.deltas)
    for moe in config.moes:  # For routing, sorting into tiles, expert outputs, and tiles' padding.
        words = moe.count**2 + moe.top * 2 * (moe.count + width + moe.width)
        blocks.append(4 * (rows * words + moe.count * 16 * (width + moe.width)))
    streams = 4 * width * (rows * (10 if devices > 1 else 8) + 64 * devices)
    # The pending KV exists by layer, and then stacked.
    return max(blocks) + streams + 2 * rows * _pending_bytes(model, config)


def _networks(drafter: Drafter) -> list[ModelConfig]:
    return [
        x.config if isinstance(x, Decoder) else x.model.config.body
        for _, x in nnx.iter_modules(drafter)
        if isinstance(x, Decoder | LearnedDrafter)
    ]


def _search(drafter: Drafter, requests: int) -> tuple[int, int]:
    """For each request: the rows that a drafter's network runs, and those with logits at once."""
    match drafter:
        case WithPromptLookup():
            return _search(drafter.inner, requests)
        case NgramDrafter():
            return 0, 0
        case StandaloneDrafter():
            return drafter.steps * drafter.top_k, drafter.top_k
        case LearnedDrafter():
            steps, beam = drafter.shape.for_batch(requests)
            if isinstance(config := drafter.model.config, DFlashConfig):
                return config.block_size, steps + beam
            return steps * beam, beam
    return drafter.num_nodes, min(drafter.num_nodes, 16)  # A guess, for a user's own.


def _proposal_bytes(model: Decoder, drafter: Drafter, layout: CacheLayout, requests: int) -> int:
    rows, scored = (model.kernels.padded_rows(requests * x) for x in _search(drafter, requests))
    passes = sum(_pass_bytes(model, config, layout, rows) for config in _networks(drafter))
    return passes + scored * _DRAFTER_COPIES * 4 * model.config.vocab_size


def _dequantized_bytes(module: nnx.Module) -> int:
    """The reference kernels dequantize whole matrices, two at once for a gated matmul."""
    sizes = [0]
    for _, layer in nnx.iter_modules(module):
        count = layer.config.count if isinstance(layer, MoE) else 1
        for param in filter(lambda x: isinstance(x, nnx.Param), vars(layer).values()):
            if isinstance(value := param.get_value(), Quantized):
                sizes.append(math.prod(value.shape) // count)
    return 2 * 4 * max(sizes)


def workspace_bytes(model: Decoder, drafter: Drafter, layout: CacheLayout, buckets: Buckets) -> int:
    config = model.config
    rows = buckets.rows[-1]
    slots = layout.slots
    features = len(drafter.feature_layers) * config.width * model.dtype.itemsize
    # What a forward pass leaves to its next stage. The last step's may not be freed yet.
    row = _pending_bytes(model, config) + features + 4 * config.width
    forwarded = rows * row
    recycled = sum(x for x in buckets.rows if buckets.looping and x <= SHORT_ROWS) * row

    drafting = max((_proposal_bytes(model, drafter, layout, n) for n in buckets.drafted), default=0)
    forward = _pass_bytes(model, config, layout, rows) + rows * features
    tile = max(logit_tile(model, x, min(x, slots) * buckets.most_nodes) for x in buckets.rows)
    sampling = tile * _SAMPLER_COPIES * 4 * config.vocab_size
    observing = sum(_pass_bytes(model, x, layout, rows + slots) for x in _networks(drafter))
    # A drafter's keys and values may be made before the sampler has finished.
    observed = 2 * rows * sum(_pending_bytes(model, x) for x in _networks(drafter))
    accepting = forwarded + max(sampling + observed, observing) + 2 * rows * features

    # Each bucket keeps a grammar mask that allows all, and two steps may have real ones.
    entries = sum(min(x, slots * buckets.most_nodes) for x in (*buckets.rows, rows, rows))
    masks = entries * config.vocab_size // 8
    trees = (16 + len(buckets.rows) + len(buckets.drafted)) * 4 * buckets.most_nodes**2
    requests = slots * (16 * layout.context_length + trees)
    weights = max(_dequantized_bytes(model), _dequantized_bytes(drafter))
    always = forwarded + recycled + masks + requests + weights + _MIB
    return max(drafting, forward, accepting) + always
