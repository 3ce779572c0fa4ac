import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from handrail.core import limits
from handrail.core.errors import ErrorCode, HandrailError
from handrail.media.decoders import Decoders
from tests.support.clips import draw_frame, make_clip, make_picture
from tests.support.servers import has_ended, wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="looks at what only Linux reports")


def never():
    return False


def assert_healthy(pool, size=(5, 3)):
    assert bytes(pool.read_image(make_picture(size), never).rgb) == draw_frame(0, size).tobytes()


@pytest.fixture
def children():
    """Lists the processes that this test has started."""
    earlier = psutil.Process().children()
    return lambda: [child for child in psutil.Process().children() if child not in earlier]


@pytest.fixture
def pool(children):
    with closing(Decoders(max_children=2)) as pool:
        yield pool
    assert children() == []


@pytest.fixture
def child(pool, children):
    assert_healthy(pool)
    (child,) = children()
    return child


def test_nothing_runs_until_start_and_then_one_child_serves_every_request(pool, children):
    assert children() == []
    pool.start()
    pool.start()
    (child,) = children()
    with pytest.raises(HandrailError):
        pool.read_image(b"text", never)
    with pool.open_video(make_clip(3), never) as video:
        frames = video.frames([0, 2])
        next(frames), next(frames)
    assert_healthy(pool)
    assert children() == [child]


def test_many_threads_share_a_bounded_pool_and_get_their_own_pixels(pool, children):
    def work(width):
        assert_healthy(pool, (width, 7))
        return {child.pid for child in children()}

    with ThreadPoolExecutor(8) as threads:
        assert len(set().union(*threads.map(work, range(1, 60)))) <= 2


def test_a_crash_fails_only_its_own_request(pool, child):
    with pool.open_video(make_clip(9), never) as doomed, pool.open_video(make_clip(9), never) as other:
        child.kill()
        with pytest.raises(HandrailError, match="crashed"):
            list(doomed.frames([4]))
        assert len(list(other.frames([4]))) == 1
    assert_healthy(pool)


def test_a_child_that_died_while_idle_costs_no_request(pool, child):
    child.kill()
    wait_until(lambda: has_ended(child.pid) and child.num_threads() <= 1)
    assert_healthy(pool)


@pytest.mark.parametrize("size", [100, 2**24], ids=["awaiting the answer", "sending the file"])
def test_a_hung_child_is_killed_and_replaced(children, size):
    with closing(Decoders(timeout_s=0.2)) as pool:
        pool.start()
        (child,) = children()
        child.send_signal(signal.SIGSTOP)
        with pytest.raises(HandrailError, match=r"took more than 0\.2 s"):
            pool.read_image(bytes(size), never)
        (replacement,) = children()
        assert replacement != child


def test_cancelling_ends_the_wait_and_the_child(pool, child):
    child.send_signal(signal.SIGSTOP)
    answers = iter([False] * 5)
    with pytest.raises(HandrailError) as caught:
        pool.read_image(make_picture(), lambda: next(answers, True))
    assert caught.value.code is ErrorCode.CANCELLED
    assert not child.is_running()
    assert_healthy(pool)


def test_a_request_that_waits_for_a_child_can_be_cancelled(pool):
    answers = iter([False] * 3)
    with pool.open_video(make_clip(1), never), pool.open_video(make_clip(1), never):
        with pytest.raises(HandrailError) as caught:
            pool.read_image(make_picture(), lambda: next(answers, True))
        assert caught.value.code is ErrorCode.CANCELLED


def test_the_wait_for_a_child_is_bounded():
    with pytest.raises(HandrailError, match="busy") as caught:
        Decoders(max_children=0, timeout_s=0.05).read_image(make_picture(), never)
    assert caught.value.code is ErrorCode.UNAVAILABLE


def test_frames_left_unread_never_reach_a_later_reader(pool):
    with pool.open_video(make_clip(9), never) as video:
        (expected,) = video.frames([7])
        next(video.frames(range(9)))
        assert list(video.frames([7])) == [expected]
        next(video.frames(range(9)))
    assert_healthy(pool)


def test_closing_fails_the_requests_in_progress(pool, child):
    child.send_signal(signal.SIGSTOP)
    asked = threading.Event()
    with ThreadPoolExecutor(1) as threads:
        request = threads.submit(pool.read_image, make_picture(), lambda: bool(asked.set()))
        asked.wait()
        pool.close()
        assert request.exception().code is ErrorCode.UNAVAILABLE
    with pytest.raises(HandrailError, match="shutting down"):
        assert_healthy(pool)


def test_an_oversized_file_is_refused_unread(pool, children):
    with pytest.raises(HandrailError, match="larger than the limit of 256 MiB"):
        pool.read_image(bytes(limits.MAX_MEDIA_BYTES + 1), never)
    assert children() == []


@linux_only
def test_a_child_that_runs_out_of_memory_is_replaced(pool, child):
    assert child.rlimit(psutil.RLIMIT_AS) == (limits.MAX_DECODER_MEMORY_BYTES,) * 2
    child.rlimit(psutil.RLIMIT_AS, (child.memory_info().vms + 2**20,) * 2)
    with pytest.raises(HandrailError, match="MiB of memory") as caught:
        pool.read_image(make_picture((6000, 4000), file_format="JPEG"), never)
    assert caught.value.code is ErrorCode.TOO_LARGE
    assert not child.is_running()
    assert_healthy(pool)


@linux_only
def test_only_a_videos_threads_yield_the_cores(pool, child):
    earlier, usual = {thread.id for thread in child.threads()}, child.nice()
    with pool.open_video(make_clip(2), never):
        started = {thread.id for thread in child.threads()} - earlier
        assert {os.getpriority(os.PRIO_PROCESS, thread) for thread in started} == {min(usual + 10, 19)}
    assert child.nice() == usual


@linux_only
def test_the_child_loads_neither_torch_nor_numpy(pool, child):
    with pool.open_video(make_clip(2, rotation=90), never) as video:
        list(video.frames([1]))
    libraries = " ".join(region.path for region in child.memory_maps())
    assert "libavcodec" in libraries
    assert "libtorch" not in libraries
    assert "_multiarray" not in libraries


def test_children_end_when_the_parent_is_killed():
    script = """
import sys
from handrail.media.decoders import Decoders
pool = Decoders()
pool.start()
print({"av", "PIL"} & set(sys.modules), flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as parent:
        assert parent.stdout.readline() == "set()\n"
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()
    wait_until(lambda: has_ended(child.pid))
