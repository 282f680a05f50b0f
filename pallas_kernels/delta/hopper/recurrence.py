"""The recurrence. A thread block holds a tile of the state in registers, and takes walks with it.

A tile is the same 16 rows of each value head that shares a key head, so a thread uses a key's
numbers once for each of them. A row of the state depends on no other, and its sums stay within
eight threads. Tokens come through a *window* of consecutive keys, in shared memory and as float32,
so a step converts nothing and doesn't wait for HBM.

A pass and a replay share `_Tile.advance`, where every FMA is explicit.
"""

import dataclasses
from collections.abc import Callable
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
_WALKERS = 32  # Thread blocks that divide a pass's short walks among them, for each tile.
_MANY_KEYS = 256  # From so many on, long walks are worth the time to compile code of their own.
_LONG = 32  # The fewest steps in a long walk, and the size of its window.
_GROUP = 4  # Its tokens in one iteration, so that their loads and shuffles overlap.
_HALF_AN_SM = 114 << 10  # Bytes of shared memory.

type _Strips = list[jax.Array]
type _State = list[_Strips]  # For each value head.
type _Answers = list[jax.Array]  # Likewise.


class _Walk(NamedTuple):
    """How far a walk has come."""

    state: _State
    step: jax.Array  # The next one.
    key: jax.Array  # That step's.


class _Window(NamedTuple):
    """In shared memory. Only a pass has the last three."""

    keys: Ref
    values: Ref
    gates: Ref
    queries: Ref = None
    overlaps: Ref = None  # The product of each key with its query.
    answers: Ref = None  # Laid out as the values are.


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


def _zeros(rows: int = _ROWS) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((rows, _STRIP), jnp.float32), _layout(rows))


def _in_strips(vector: Ref) -> _Strips:
    starts = range(0, vector.shape[0], _STRIP)
    parts = (mosaic.load(vector.at[pl.ds(i, _STRIP)], _STATE.reduce(0)) for i in starts)
    return [mosaic.along_columns(x, (_ROWS, _STRIP), _STATE) for x in parts]


def _part(ref: Ref, index: int, width: int) -> Ref:
    return ref.at[..., pl.ds(index * width, width)]


def _store_side_by_side(ref: Ref, parts: list[jax.Array]) -> None:
    for i, x in enumerate(parts):
        mosaic.store(_part(ref, i, x.shape[-1]), x)


def _short_window(keys: int, requests: int) -> int:
    return 16 if keys >= 16 and keys > requests else 4


def _expects_long_walks(keys: int, most_walks: int) -> bool:
    return keys >= _MANY_KEYS and keys > most_walks


def _at_least(x: jax.Array, size: int, axis: int = 0) -> jax.Array:
    return mosaic.pad_to(x, *x.shape[:axis], max(x.shape[axis], size), *x.shape[axis + 1 :])


@dataclasses.dataclass(frozen=True)
class _Tile:
    """A thread block's part of the state. No result depends on `window_size`."""

    sizes: DeltaSizes
    window_size: int
    interpret: bool

    @property
    def grid(self) -> dict[str, int]:
        return {"head": self.sizes.key_heads, "tile": self.sizes.value_dim // _ROWS}

    def window(self, answers: bool) -> _Window:
        x = self.sizes
        rows: list[tuple[int, ...]] = [(x.key_dim,), (x.group * _ROWS,), (2 * x.group,)]
        if answers:
            rows += [(x.key_dim,), (), (x.group * _ROWS,)]
        return _Window(*(plgpu.SMEM((self.window_size, *row), jnp.float32) for row in rows))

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

        def strips(ref: Ref, start: int) -> _Strips:
            starts = range(start, start + sizes.key_dim, _STRIP)
            return [load(ref, pl.ds(i, _STRIP), _layout(size)) for i in starts]

        keys = strips(records.vectors, sizes.channels)
        columns = self.among_values(sizes.channels + sizes.key_dim)
        values = [load(records.vectors, x, _layout(size, 2)) for x in columns]
        gates = load(records.gates, slice(None), _layout(size, 2, spread=False))
        loaded = [(window.keys, keys), (window.values, values), (window.gates, [gates])]
        if queries is not None:
            found = strips(queries, 0)
            loaded += [(window.queries, found), (window.overlaps, [self._times(found, keys)])]
        self._barrier()  # No warp still reads the last window.
        for ref, parts in loaded:
            _store_side_by_side(ref, parts)
        self._barrier()

    def _fma(self, a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
        layout = _layout(len(c)) if c.ndim == 2 else _PER_ROW
        return mosaic.multiply_add(a, b, c, self.interpret, layout)

    def _times(self, a: _Strips, b: _Strips) -> jax.Array:
        """Each row's dot product. Over several strips, `sum`'s order would depend on the rows."""
        total = _zeros(len(a[0]))
        for x, y in zip(a, b, strict=True):
            total = self._fma(x, y, total)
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
            value = mosaic.load(_part(window.values.at[slot], i, _ROWS), _PER_ROW)
            update = self._fma(jnp.full(_ROWS, -alpha), self._times(head, key), value) * beta
            if query is not None:
                remembered = self._times(head, query) * alpha
                answers.append(
                    self._fma(jnp.full(_ROWS, window.overlaps[slot]), update, remembered)
                )
            update = plgpu.layout_cast(mosaic.along_rows(update, (_ROWS, _STRIP)), _STATE)
            after.append([self._fma(update, k, x * alpha) for k, x in zip(key, head, strict=True)])
        return after, answers

    def _store_answers(self, out: Ref, keys: jax.Array | pl.Slice, answers: _Answers) -> None:
        for columns, x in zip(self.among_values(), answers, strict=False):
            mosaic.store(out.at[keys, jax.lax.axis_index("head"), columns], x)

    def _sweep(self, state: _State, window: _Window, first: jax.Array, out: Ref) -> _State:
        """Visits all of a window's keys in order, from `first` on."""

        def visit_group(group: jax.Array, state: _State) -> _State:
            unstored = []  # No load could pass a store.
            for slot in (group * _GROUP + i for i in range(_GROUP)):
                state, answers = self.advance(state, window, slot)
                unstored += [(slot, answers)] if answers else []
            for slot, answers in unstored:
                _store_side_by_side(window.answers.at[slot], answers)
            return state

        state = jax.lax.fori_loop(0, self.window_size // _GROUP, visit_group, state)
        if out is not None:
            self._barrier()
            layout = _layout(self.window_size, 2)
            heads = [
                mosaic.load(_part(window.answers, i, _ROWS), layout) for i in range(len(state))
            ]
            self._store_answers(out, pl.ds(first, self.window_size), heads)
        return state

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
        size = self.window_size

        def key_at(step: jax.Array | int) -> jax.Array:
            return walks.keys[first + jnp.minimum(step, count - 1)]

        def through_window(at: _Walk) -> _Walk:
            base = jnp.minimum(at.key, records.gates.shape[0] - size)
            self.fill(window, records, queries, base)

            def is_inside(at: _Walk) -> jax.Array:
                return (at.step < count) & (at.key >= base) & (at.key < base + size)

            def visit(at: _Walk) -> _Walk:
                next_key = key_at(at.step + 1)
                state, answers = self.advance(at.state, window, at.key - base)
                self._store_answers(out, at.key, answers)
                return _Walk(state, at.step + 1, next_key)

            return jax.lax.while_loop(is_inside, visit, at)

        def sweep_window(i: jax.Array, state: _State) -> _State:
            self.fill(window, records, queries, first_key + i * size)
            return self._sweep(state, window, first_key + i * size, out)

        step = jnp.int32(0)
        if size == _LONG:
            # A path's keys rise, but for one fall from the earlier nodes to the batch's rows.
            first_key = key_at(0)
            is_run = key_at(count - 1) - first_key == count - 1
            whole_windows = jnp.where(is_run, jax.lax.div(count, size), step)
            state = jax.lax.fori_loop(0, whole_windows, sweep_window, state)
            step = whole_windows * size
        start = _Walk(state, step, key_at(step))
        return jax.lax.while_loop(lambda at: at.step < count, through_window, start).state


def answer(
    sizes: DeltaSizes,
    queries: jax.Array,
    records: Records,
    past: DeltaContext | None,
    plan: DeltaPlan,
    interpret: bool,
) -> jax.Array:
    """float32 [rows, key_heads, values]. `records` has an entry for each key.

    Short walks wait for memory, so many share an SM. Long ones have a launch of their own.
    """
    most_walks = len(plan.longest_first)
    short_window = _short_window(len(records.gates), len(plan.read))
    keys = max(len(records.gates), short_window)
    two_launches = _expects_long_walks(keys, most_walks)

    def launch(long: bool) -> Callable[..., jax.Array]:
        tile = _Tile(sizes, _LONG if long else short_window, interpret)
        walkers = 1 if long else min(_WALKERS, most_walks)
        scratch: dict[str, Any] = {"window": tile.window(answers=True)}
        if long:  # Two tiles on one SM would take twice as long as all the others.
            scratch["ballast"] = plgpu.SMEM((_HALF_AN_SM,), jnp.uint8)

        def kernel(
            inputs: Ref, states: Ref, plan: Ref, out: Ref, window: _Window, **_: Ref
        ) -> None:
            records, queries = inputs

            def leaf_at(turn: jax.Array) -> jax.Array:
                return plan.longest_first[jnp.minimum(turn, most_walks - 1)]

            def has_walk(turn: jax.Array) -> jax.Array:
                steps = plan.walks.steps[leaf_at(turn)]
                return (turn < most_walks) & (steps >= (_LONG if long else 1))

            def take_turn(turn: jax.Array) -> jax.Array:
                leaf = leaf_at(turn)

                @pl.when(long or not two_launches or plan.walks.steps[leaf] < _LONG)
                def walk() -> None:
                    state = tile.zeros()
                    if states is not None:
                        pool, layer = states
                        state = tile.read(pool.at[layer[0]], plan.read[plan.request[leaf]])
                    tile.walk(state, plan.walks, leaf, window, records, queries, out)

                return turn + walkers

            jax.lax.while_loop(has_walk, take_turn, jax.lax.axis_index("walker"))

        return mosaic.launch(
            kernel,
            name="delta_answer_long" if long else "delta_answer",
            grid={"walker": walkers, **tile.grid},
            out=jax.ShapeDtypeStruct((keys, sizes.key_heads, sizes.values), jnp.float32),
            scratch=scratch,
            own_barriers=True,
            in_place=long,
            interpret=interpret,
        )

    inputs = jax.tree.map(lambda x: _at_least(x, keys), (records, queries))
    arguments = inputs, None if past is None else (past.states, past.layer), plan
    answers = launch(long=False)(*arguments)
    if two_launches:
        answers = launch(long=True)(*arguments, answers)
    return answers[: len(queries)]


def replay(records: Records, plan: ReplayPlan, states: jax.Array, interpret: bool) -> jax.Array:
    """The layers alone fill the GPU, so each thread block takes all the requests in turn."""
    keys, requests = records.gates.shape[1], len(plan.read)
    window_size = _LONG if _expects_long_walks(keys, requests) else _short_window(keys, requests)
    tile = _Tile(replay_sizes(records, states), window_size, interpret)

    def kernel(records_ref: Ref, plan_ref: Ref, states_ref: Ref, window: _Window) -> None:
        layer = jax.lax.axis_index("layer")
        mine = Records(*(x.at[layer] for x in records_ref))
        pool = states_ref.at[layer]

        def replay_request(request: jax.Array) -> None:
            state = tile.read(pool, plan_ref.read[request])
            state = tile.walk(state, plan_ref.walks, request, window, mine)
            tile.write(pool, plan_ref.write[request], state)

        @pl.loop(0, requests)
        def each_request(request: jax.Array) -> None:
            pl.when(plan_ref.walks.steps[request] > 0)(lambda: replay_request(request))

    return mosaic.launch(
        kernel,
        name="delta_replay",
        grid={"layer": len(states), **tile.grid},
        out=jax.ShapeDtypeStruct(states.shape, states.dtype),
        scratch={"window": tile.window(answers=False)},
        own_barriers=True,
        in_place=True,
        interpret=interpret,
    )(jax.tree.map(lambda x: _at_least(x, window_size, axis=1), records), plan, states)
