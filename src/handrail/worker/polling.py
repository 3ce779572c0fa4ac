"""Reads the front's commands with less delay while one client sends them back to back."""

import io
import os
import select
import socket
from time import perf_counter
from typing import Any

# Waking a sleeping core takes as long as a quick model's whole answer, most of all in a virtual machine.
_MAX_POLL_S = 0.001
_PAUSED_READS = 32
BUFFER_BYTES = 2**13  # of the BufferedReader around it, which reads the rest of a large packet directly


class PollingReader(io.RawIOBase):
    """It polls before it sleeps, but only if its last wait was short enough for that to have paid."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._waited_s = _MAX_POLL_S
        self._paused_reads = 0

    def pause_polling(self) -> None:
        """Requests overlap. Their delay is then hidden, and the core is better left to the front."""
        self._paused_reads = _PAUSED_READS

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        began_s = perf_counter()
        if self._paused_reads:
            self._paused_reads -= 1
        elif self._waited_s < _MAX_POLL_S and len(buffer) <= BUFFER_BYTES:  # else the front is busy sending
            while not self._poller.poll(0) and perf_counter() - began_s < _MAX_POLL_S:
                os.sched_yield()  # the front or the client may want this core
        count = self._connection.recv_into(buffer)
        self._waited_s = perf_counter() - began_s
        return count
