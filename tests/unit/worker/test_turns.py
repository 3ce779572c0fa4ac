import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from handrail.core.errors import HandrailError
from handrail.core.owner import Owner
from handrail.core.requests import GenerationRequest, Media, Modality
from handrail.worker.runtimes.generate import turns
from handrail.worker.runtimes.generate.pixel_reader import MediaSlots
from handrail.worker.runtimes.generate.preparation import Preparation
from handrail.worker.runtimes.generate.turns import FairSlots


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(turns, "_POLL_S", 0.001)


def order_of(slots, first, names):
    """A name is a key's letter and a request's digit. They queue in order while `first` has the last slot."""
    order = []

    def take(name, is_queued):
        with slots.hold(Owner(*name), lambda: is_queued.set()):
            order.append(name)

    with ThreadPoolExecutor(len(names)) as pool, slots.hold(Owner(*first), lambda: False):
        for name in names:
            pool.submit(take, name, is_queued := threading.Event())
            assert is_queued.wait(30)
    return order


def test_keys_take_turns_and_so_do_the_requests_of_a_key():
    order = order_of(FairSlots(1), "a1", ["a1", "a1", "a1", "a2", "b1", "b2"])
    assert order == ["b1", "a2", "b2", "a1", "a1", "a1"]


def test_a_free_slot_goes_to_the_key_that_holds_fewest():
    slots = FairSlots(2)
    with slots.hold(Owner("a", "1"), lambda: False):
        assert order_of(slots, "b1", ["a2", "b2", "b3"]) == ["b2", "b3", "a2"]


def test_a_cancelled_wait_takes_no_slot():
    slots = FairSlots(1)
    with ExitStack() as held:
        held.enter_context(slots.hold(Owner("a"), lambda: False))
        with pytest.raises(HandrailError):
            held.enter_context(slots.hold(Owner("b"), lambda: True))
    with slots.hold(Owner("c"), lambda: True):
        pass


def test_spare_slots_are_for_a_keys_first_picture_and_another_keys_first_video():
    def is_granted(key, *kinds):
        preparation = Preparation(GenerationRequest(""), lambda: True, key)
        try:
            held.enter_context(slots.hold(preparation, [Media(kind, b"") for kind in kinds]))
        except HandrailError:
            return False
        return True

    slots, image, video = MediaSlots(4), Modality.IMAGE, Modality.VIDEO
    for _ in range(2):  # every slot comes back
        with ExitStack() as held:
            assert [is_granted("a", video) for _ in range(5)] == [True] * 4 + [False]
            assert not is_granted("a", *[image] * 5)
            assert [is_granted(key, video) for key in "bc"] == [True, False]
            assert [is_granted(key, image) for key in "aac"] == [True, False, False]
