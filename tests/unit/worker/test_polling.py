"""A worker polls for its next command only while that pays."""

import socket

from handrail.worker import polling


def polls_for(monkeypatch, waits_s, pause_at=None):
    """Whether each read polled, on a clock by which it waits so long."""
    polled, now_s = [], 0.0

    class Connection:
        def recv_into(self, buffer):
            nonlocal now_s
            now_s += waits_s[len(polled) - 1]
            return 1

    def sched_yield():
        polled[-1] = True
        writer.send(b"x")

    monkeypatch.setattr(polling, "perf_counter", lambda: now_s)
    monkeypatch.setattr(polling.os, "sched_yield", sched_yield)
    writer, silent = socket.socketpair()
    with writer, silent:
        Connection.fileno = silent.fileno
        reader = polling.PollingReader(Connection())
        for index in range(len(waits_s)):
            if index == pause_at:
                reader.pause_polling()
            polled.append(False)
            reader.readinto(bytearray(1))
            if polled[-1]:
                silent.recv(1)
    return polled


def test_it_polls_only_after_a_short_wait(monkeypatch):
    assert polls_for(monkeypatch, [1e-4, 1e-4, 1, 1, 1e-4, 1e-4]) == [False, True, True, False, False, True]


def test_it_does_not_poll_for_a_while_after_requests_have_overlapped(monkeypatch):
    assert polls_for(monkeypatch, [1e-4] * 35, pause_at=2) == [False, True, *[False] * 32, True]
