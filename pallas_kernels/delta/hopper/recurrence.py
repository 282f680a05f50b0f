"""The recurrence. A thread block holds a tile of the state in registers, and takes walks with it.

A tile is the same 16 rows of each value head that shares a key head, so a thread uses a key's
numbers once for each of them. A row of the state depends on no other, and its sums stay within
eight threads. Tokens come through a *window* of consecutive keys, in shared memory and as float32,
so a step converts nothing and doesn't wait for HBM.

A pass and a replay share `_Tile.advance`, where every FMA is explicit.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp

from pallas_kernels.common import mosaic
from pallas_kernels.common.jax_internals import ptx
from pallas_kernels.common.mosaic import Ref
from pallas_kernels.delta.inputs import DeltaContext, DeltaSizes, Records, replay_sizes
from pallas_kernels.delta.plan import DeltaPlan, ReplayPlan

_ROWS = 16
_STRIP = 32  # Columns, four in each thread.
_WALKERS = 8  # Thread blocks that divide a pass's walks among them, for each tile.
_MANY_KEYS = 256  # From so many on, a kernel is built for a long chunk.
_GROUP = 4  # That chunk's tokens in one iteration, so that their loads and shuffles overlap.

type _Strips = list[jax.Array]
type _State = list[_Strips]  # For each value head.
type _Answers = list[jax.Array]  # Likewise.


class _Walk(NamedTuple):
    """How far a walk has come."""

    state: _State
    step: jax.Array  # The next one.
    key: jax.Array  # That step's.


class _Window(NamedTuple):
    """In shared memory. Only a pass has the last two."""

    keys: Ref
    values: Ref
    gates: Ref
    queries: Ref = None
    overlaps: Ref = None  # The product of each key with its query.


def _layout(rows: int, vector: int = 4, spread: bool = True) -> Any:
    """A warp takes four rows. A row's eight lanes each take a `vector`, or all the same one."""
    columns = 8 * vector if spread else vector
    lanes = -2 if spread else plgpu.Replicated(8)
    tiles = [(4, columns), (vector,)] if spread else [(4, vector)]
    row = -3 if spread else -2
    warps: Any = plgpu.Replicated(4)
    if rows >= _ROWS:
        tiles, warps = [(_ROWS, columns), *tiles], row - 2
    return plgpu.Layout.TILED(
        plgpu.Tiling(tuple(tiles)), warp_dims=(warps,), lane_dims=(row, lanes), vector_dim=-1
    )


_STATE = _layout(_ROWS)
_PER_ROW = _STATE.reduce(1)


def _zeros() -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((_ROWS, _STRIP), jnp.float32), _STATE)


def _in_strips(vector: Ref) -> _Strips:
    starts = range(0, vector.shape[0], _STRIP)
    parts = (mosaic.load(vector.at[pl.ds(i, _STRIP)], _STATE.reduce(0)) for i in starts)
    return [mosaic.along_columns(x, (_ROWS, _STRIP), _STATE) for x in parts]


def _at_least(x: jax.Array, size: int, axis: int = 0) -> jax.Array:
    return mosaic.pad_to(x, *x.shape[:axis], max(x.shape[axis], size), *x.shape[axis + 1 :])


@dataclasses.dataclass(frozen=True)
class _Tile:
    """A thread block's part of the state. No result depends on `keys` or `requests`."""

    sizes: DeltaSizes
    keys: int
    requests: int
    interpret: bool

    @property
    def expects_chunk(self) -> bool:
        return self.keys >= _MANY_KEYS and self.keys > self.requests

    @property
    def window_size(self) -> int:
        if self.expects_chunk:
            return 32
        return 16 if self.keys >= 16 and self.keys > self.requests else 4

    @property
    def grid(self) -> dict[str, int]:
        return {"head": self.sizes.key_heads, "tile": self.sizes.value_dim // _ROWS}

    def scratch(self, answers: bool) -> dict[str, _Window]:
        x = self.sizes
        rows: list[tuple[int, ...]] = [(x.key_dim,), (x.group * _ROWS,), (2 * x.group,)]
        if answers:
            rows += [(x.key_dim,), ()]
        return {"window": _Window(*(plgpu.SMEM((self.window_size, *r), jnp.float32) for r in rows))}

    def among_values(self, start: int = 0) -> list[pl.Slice]:
        """The tile's rows in a vector that has its key head's values from `start` on."""
        first = start + jax.lax.axis_index("tile") * _ROWS
        return [pl.ds(first + i, _ROWS) for i in range(0, self.sizes.values, self.sizes.value_dim)]

    def _parts(self, state: Ref) -> list[list[Ref]]:
        first = jax.lax.axis_index("head") * self.sizes.group
        rows = pl.ds(jax.lax.axis_index("tile") * _ROWS, _ROWS)
        strips = [pl.ds(i, _STRIP) for i in range(0, self.sizes.key_dim, _STRIP)]
        return [[state.at[first + i, rows, x] for x in strips] for i in range(self.sizes.group)]

    def zeros(self) -> _State:
        return [[_zeros()] * (self.sizes.key_dim // _STRIP)] * self.sizes.group

    def read(self, states: Ref, index: jax.Array) -> _State:
        """From one layer's states, or zeros if `index` is negative."""

        def load() -> _State:
            return [[mosaic.load(x, _STATE) for x in h] for h in self._parts(states.at[index])]

        return jax.lax.cond(index >= 0, load, self.zeros)

    def write(self, states: Ref, index: jax.Array, state: _State) -> None:
        for refs, head in zip(self._parts(states.at[index]), state, strict=True):
            for ref, strip in zip(refs, head, strict=True):
                mosaic.store(ref, strip)

    def _barrier(self) -> None:
        if not self.interpret:
            ptx("bar.sync 0;")

    def fill(self, window: _Window, records: Ref, queries: Ref, first: jax.Array) -> None:
        """Loads the keys from `first` on."""
        sizes, size = self.sizes, self.window_size

        def load(ref: Ref, columns: pl.Slice | slice, layout: Any) -> jax.Array:
            part = ref.at[pl.ds(first, size), jax.lax.axis_index("head"), columns]
            return mosaic.load(part, layout).astype(jnp.float32)

        keys = load(records.vectors, pl.ds(sizes.channels, sizes.key_dim), _layout(size))
        gates = load(records.gates, slice(None), _layout(size, 2, spread=False))
        unstored = [(window.keys, keys), (window.gates, gates)]
        for i, columns in enumerate(self.among_values(sizes.channels + sizes.key_dim)):
            values = load(records.vectors, columns, _layout(size, 2))
            unstored.append((window.values.at[:, pl.ds(i * _ROWS, _ROWS)], values))
        if queries is not None:
            found = load(queries, slice(None), _layout(size))
            # Products of 16-bit numbers are exact, so an FMA here would change no bit.
            unstored += [(window.queries, found), (window.overlaps, (found * keys).sum(axis=1))]
        self._barrier()  # No warp still reads the last window.
        for ref, x in unstored:
            mosaic.store(ref, x)
        self._barrier()

    def _fma(self, a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
        layout = _STATE if c.ndim == 2 else _PER_ROW
        return mosaic.multiply_add(a, b, c, self.interpret, layout)

    def _times(self, head: _Strips, vector: _Strips) -> jax.Array:
        total = _zeros()
        for strip, x in zip(head, vector, strict=True):
            total = self._fma(strip, x, total)
        return total.sum(axis=1)

    def advance(self, state: _State, window: _Window, slot: jax.Array) -> tuple[_State, _Answers]:
        """The state after a token, and the answers to its query if the window has one.

        An answer comes from the old state and the update, so both products run side by side.
        """
        key = _in_strips(window.keys.at[slot])
        query = None if window.queries is None else _in_strips(window.queries.at[slot])
        after, answers = [], []
        for i, head in enumerate(state):
            beta, alpha = window.gates[slot, i], window.gates[slot, len(state) + i]
            value = mosaic.load(window.values.at[slot, pl.ds(i * _ROWS, _ROWS)], _PER_ROW)
            update = self._fma(jnp.full(_ROWS, -alpha), self._times(head, key), value) * beta
            if query is not None:
                remembered = self._times(head, query) * alpha
                answers.append(
                    self._fma(jnp.full(_ROWS, window.overlaps[slot]), update, remembered)
                )
            update = plgpu.layout_cast(mosaic.along_rows(update, (_ROWS, _STRIP)), _STATE)
            after.append([self._fma(update, k, x * alpha) for k, x in zip(key, head, strict=True)])
        return after, answers

    def walk(
        self,
        state: _State,
        walks: Ref,
        index: jax.Array,
        window: _Window,
        records: Ref,
        queries: Ref = None,
        out: Ref = None,
    ) -> _State:
        """Takes a walk that isn't empty, and writes the answers to any `queries` to `out`."""
        first, count = walks.first[index], walks.steps[index]

        def key_at(step: jax.Array | int) -> jax.Array:
            return walks.keys[first + jnp.minimum(step, count - 1)]

        # A path's keys rise, but for one fall from the earlier nodes to the batch's rows.
        is_run = key_at(count - 1) - key_at(0) == count - 1

        def through_window(at: _Walk) -> _Walk:
            base = jnp.minimum(at.key, records.gates.shape[0] - self.window_size)
            end = base + self.window_size
            self.fill(window, records, queries, base)

            def visit(at: _Walk, tokens: int = 1) -> _Walk:
                """Several tokens must have consecutive keys."""
                state, next_key, unstored = at.state, key_at(at.step + tokens), []
                for key in (at.key + i for i in range(tokens)):
                    state, answers = self.advance(state, window, key - base)
                    unstored += [(key, *x) for x in zip(self.among_values(), answers, strict=False)]
                for key, columns, x in unstored:  # No load could pass a store.
                    mosaic.store(out.at[key, jax.lax.axis_index("head"), columns], x)
                return _Walk(state, at.step + tokens, next_key)

            def has_group(at: _Walk) -> jax.Array:
                return is_run & (at.step + _GROUP <= count) & (at.key + _GROUP <= end)

            def has_token(at: _Walk) -> jax.Array:
                return (at.step < count) & (at.key >= base) & (at.key < end)

            if self.expects_chunk:
                at = jax.lax.while_loop(has_group, lambda at: visit(at, _GROUP), at)
            return jax.lax.while_loop(has_token, visit, at)

        start = _Walk(state, jnp.int32(0), key_at(0))
        return jax.lax.while_loop(lambda at: at.step < count, through_window, start).state


def answer(
    sizes: DeltaSizes,
    queries: jax.Array,
    records: Records,
    past: DeltaContext | None,
    plan: DeltaPlan,
    interpret: bool,
) -> jax.Array:
    """float32 [rows, key_heads, values]. `records` has an entry for each key."""
    rows, most_walks = len(queries), len(plan.longest_first)
    tile = _Tile(sizes, len(records.gates), len(plan.read), interpret)
    keys = max(len(records.gates), tile.window_size)
    walkers = min(_WALKERS, most_walks)

    def kernel(
        records_ref: Ref,
        queries_ref: Ref,
        states_ref: Ref,
        plan_ref: Ref,
        out_ref: Ref,
        window: _Window,
    ) -> None:
        def leaf_at(turn: jax.Array) -> jax.Array:
            return plan_ref.longest_first[jnp.minimum(turn, most_walks - 1)]

        def has_walk(turn: jax.Array) -> jax.Array:
            return (turn < most_walks) & (plan_ref.walks.steps[leaf_at(turn)] > 0)

        def take_walk(turn: jax.Array) -> jax.Array:
            leaf = leaf_at(turn)
            state = tile.zeros()
            if states_ref is not None:
                pool, layer = states_ref
                state = tile.read(pool.at[layer[0]], plan_ref.read[plan_ref.request[leaf]])
            tile.walk(state, plan_ref.walks, leaf, window, records_ref, queries_ref, out_ref)
            return turn + walkers

        jax.lax.while_loop(has_walk, take_walk, jax.lax.axis_index("walker"))

    inputs = jax.tree.map(lambda x: _at_least(x, keys), (records, queries))
    # The tiles of a long walk need an SM each. An early start would crowd the first SMs to be free.
    with mosaic.dependent_launch(mosaic.dependent_launch.value and not tile.expects_chunk):
        return mosaic.launch(
            kernel,
            name="delta_answer",
            grid={"walker": walkers, **tile.grid},
            out=jax.ShapeDtypeStruct((keys, sizes.key_heads, sizes.values), jnp.float32),
            scratch=tile.scratch(answers=True),
            own_barriers=True,
            interpret=interpret,
        )(*inputs, None if past is None else (past.states, past.layer), plan)[:rows]


def replay(records: Records, plan: ReplayPlan, states: jax.Array, interpret: bool) -> jax.Array:
    """The layers alone fill the GPU, so each thread block takes all the requests in turn."""
    tile = _Tile(replay_sizes(records, states), records.gates.shape[1], len(plan.read), interpret)

    def kernel(records_ref: Ref, plan_ref: Ref, states_ref: Ref, window: _Window) -> None:
        layer = jax.lax.axis_index("layer")
        mine = Records(*(x.at[layer] for x in records_ref))
        pool = states_ref.at[layer]

        def replay_request(request: jax.Array) -> None:
            state = tile.read(pool, plan_ref.read[request])
            state = tile.walk(state, plan_ref.walks, request, window, mine)
            tile.write(pool, plan_ref.write[request], state)

        @pl.loop(0, len(plan.read))
        def each_request(request: jax.Array) -> None:
            pl.when(plan_ref.walks.steps[request] > 0)(lambda: replay_request(request))

    return mosaic.launch(
        kernel,
        name="delta_replay",
        grid={"layer": len(states), **tile.grid},
        out=jax.ShapeDtypeStruct(states.shape, states.dtype),
        scratch=tile.scratch(answers=False),
        own_barriers=True,
        in_place=True,
        interpret=interpret,
    )(jax.tree.map(lambda x: _at_least(x, tile.window_size, axis=1), records), plan, states)
