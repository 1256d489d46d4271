import itertools
import random
import threading
import time
from contextlib import closing

import pytest

from dprep.preprocess.runner.threads import Threads


@pytest.fixture(params=[1, 2, 5])
def threads(request):
    with closing(Threads(request.param)) as threads:
        yield threads


def dawdle(number):
    time.sleep(random.Random(number).random() / 1000)
    return number


def test_a_relay_keeps_each_item_on_one_thread_and_stores_them_in_order(threads):
    stored = []
    items = ((number, threading.get_ident()) for number in range(200))

    def work(item):
        return dawdle(item[0]), {item[1], threading.get_ident()}

    def store(item):
        stored.append(dawdle(item[0]))
        return item[0], item[1] | {threading.get_ident()}

    numbers, carriers = zip(*threads.relay(work, store, items), strict=True)
    assert stored == list(numbers) == list(range(200))
    assert {len(carrier) for carrier in carriers} == {1}
    assert len(set().union(*carriers)) == threads.count
    assert list(threads.relay(work, store, [])) == []


@pytest.mark.parametrize("failing", ["take", "work", "store"])
def test_a_relay_raises_the_first_failure_and_stores_nothing_after_it(threads, failing):
    stored = []

    def step(name, number):
        if name == failing and number >= 20:
            time.sleep(0.02 * (number == 20))  # so that later items fail sooner
            raise ValueError(number)
        return dawdle(number)

    items = (step("take", number) for number in itertools.count())
    relay = threads.relay(
        lambda number: step("work", number),
        lambda number: stored.append(step("store", number)),
        items,
    )
    with pytest.raises(ValueError, match=r"^20$"):
        list(relay)
    assert stored == list(range(20))


def test_a_relay_has_ended_once_its_caller_stops(threads):
    stored = []
    with closing(threads.relay(dawdle, stored.append, itertools.count())) as relay:
        next(relay)
    count = len(stored)
    time.sleep(0.02)
    assert stored == list(range(count))
