"""The scheduler against a pretend device, which checks every page that a step reads or writes."""

import random

import pytest

from specjax.scheduler.pages import Pages
from specjax.scheduler.scheduler import Capacity, Request, Scheduler


class Device:
    """Runs steps at once. Each cell of its pool holds the prefix that its key would stand for."""

    def __init__(self, capacity, rng):
        self.capacity, self.rng, self.pool, self.slots = capacity, rng, {}, {}

    def run(self, step):
        for stay in step.admitted:
            self.slots[stay.slot] = {"tokens": list(stay.request.tokens), "length": stay.shared}
        writes, outputs = {}, []
        for stay in step.stays:
            slot, size = self.slots[stay.slot], self.capacity.page_size
            tokens, start = slot["tokens"], slot["length"]
            if step.shape.prefill_width:
                end = min(start + step.shape.prefill_width, stay.given)
            else:
                end = min(
                    start + self.rng.randint(1, self.capacity.tokens_a_round),
                    stay.request.limit - 1,
                )
            known = len(tokens)
            while len(tokens) <= end:
                tokens.append(sum(tokens) % 3)
            assert len(stay.pages) * size > end  # A drafter may store the newest token too.
            for position in range(end):
                cell = stay.pages[position // size], position % size
                if position < start:
                    assert self.pool[cell] == tokens[: position + 1]
                else:
                    assert cell not in writes
                    writes[cell] = tokens[: position + 1]
            slot["length"] = end
            outputs.append(tokens[known:])
        self.pool |= writes
        return outputs


@pytest.mark.parametrize("seed", range(40))
def test_every_request_ends_and_reads_only_its_own_prefix(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 4, 16])
    capacity = Capacity(
        rng.randint(1, 6),
        rng.choice([96, 400]) // size,
        size,
        rng.choice([5, 128]),
        rng.randint(1, 9),
        seed % 4 > 0,
    )
    scheduler, device, unread = Scheduler(capacity), Device(capacity, rng), None
    arriving = [
        Request([0] * rng.randint(1, 50) + [rng.randrange(3)], rng.randint(52, 96))
        for _ in range(30)
    ]
    requests, aborted = list(arriving), set()
    for _ in range(10_000):
        if arriving and rng.random() < 0.5:
            scheduler.add(arriving.pop())
        if scheduler.running and rng.random() < 0.01:
            aborted.add(victim := rng.choice(list(scheduler.running)))
            scheduler.remove(victim)
        if rng.random() < 0.01:
            scheduler.pages.forget()
        step = scheduler.next_step()
        last, unread = unread, step and list(zip(step.stays, device.run(step), strict=True))
        for stay, tokens in last or ():
            if scheduler.is_current(stay) and tokens:
                scheduler.record(stay, tokens)
                if len(stay.request.tokens) == stay.request.limit:
                    scheduler.remove(stay.request)
        if not (arriving or scheduler.waiting or scheduler.running):
            break
    assert all(len(r.tokens) == r.limit or r in aborted for r in requests)
    assert scheduler.pages.available == capacity.pages


def test_a_long_prompt_holds_a_stream_up_for_one_chunk_at_most():
    scheduler = Scheduler(Capacity(2, 100, 16, 32, 1, True))
    scheduler.add(Request([1], 100))
    scheduler.next_step()
    scheduler.add(Request([2] * 128, 200))
    assert [scheduler.next_step().shape.prefill_width for _ in range(8)] == [None, 32] * 4


def test_the_least_recently_used_prefix_goes_first_and_from_its_end():
    pages = Pages(4)
    for name in "ab":
        held = pages.take(2)
        for i, page in enumerate(held):
            pages.publish(f"{name}{i}".encode(), page)
        pages.release(held)
    used_again = pages.find([b"a0", b"a1"])
    pages.share(used_again)
    pages.release(used_again)
    pages.take(1)
    assert (len(pages.find([b"a0", b"a1"])), len(pages.find([b"b0", b"b1"]))) == (2, 1)


def test_a_result_from_before_a_preemption_is_stale_although_the_request_runs_again():
    scheduler, request = Scheduler(Capacity(1, 8, 16, 32, 1, True)), Request([1, 2], 50)
    scheduler.add(request)
    (before,) = scheduler.next_step().stays
    scheduler.remove(request)
    scheduler.add(request)
    (after,) = scheduler.next_step().stays
    assert before.slot == after.slot
    assert (scheduler.is_current(before), scheduler.is_current(after)) == (False, True)
