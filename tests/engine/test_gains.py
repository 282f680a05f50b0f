"""A launch of three steps, with two decoding requests and a prompt's last chunk."""

import collections
import types

import numpy as np

from specjax.engine.gains import Gains


def launch():
    count = np.array([[2, 1, 1], [3, 0, 0], [1, 0, 0]])
    rows = np.broadcast_to(np.array([[0, 2, 3], [4, 9, 9], [7, 9, 9]]), (3, 3, 3))
    accepted = types.SimpleNamespace(
        count=count,
        tokens=np.arange(27).reshape(3, 3, 3),
        rows=rows,
        drafted=np.array([[3, 2, 0], [4, 0, 0], [5, 0, 0]]),
        failed=np.array([[0, 0, 0], [0, 1, 0], [0, 0, 0]], bool),
    )
    return Gains(accepted, types.SimpleNamespace(chosen=-np.arange(24.0).reshape(3, 8)), decodes=2)


def test_each_request_gets_its_tokens_and_their_rows_logprobs_in_order():
    gains = launch()
    assert list(map(gains.tokens, range(3))) == [[0, 1, 9, 10, 11, 18], [3], [6]]
    assert list(map(gains.logprobs, range(3))) == [[0, -2, -8, -10, -11, -16], [-4], [-7]]
    assert gains.failed == [False, True, False]
    assert list(gains.totals()) == [(3, 6, 12), (1, 1, 2)]


def test_rounds_after_a_stop_string_count_for_nothing():
    gains = launch()
    gains.keep(0, 3)
    assert list(gains.rounds(0)) == [(0, 2), (1, 1)]
    assert list(gains.totals()) == [(2, 3, 7), (1, 1, 2)]
    by_length, by_width = collections.Counter(), collections.Counter()
    gains.tally(by_length, by_width)
    assert (by_length, by_width) == ({2: 1, 1: 2}, {4: 1, 5: 1, 3: 1})
