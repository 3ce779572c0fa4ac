"""A TCP port, and the sentence that says why it cannot be had."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from handrail.core.errors import HandrailError


class Port:
    """It is bound before any model is fetched, so that a port in use is reported at once.

    Until `listen`, connections are refused rather than left waiting.
    """

    def __init__(self, host: str, number: int, *, host_flag: str, number_flag: str) -> None:
        self._host = host
        self._number = number
        self._host_flag = host_flag
        self._number_flag = number_flag
        self.socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)

    @property
    def address(self) -> str:
        """With the host as it was given, and the number that was taken."""
        return _join(self._host, self._number)

    @property
    def numeric_address(self) -> str:
        return _join(*self.socket.getsockname()[:2])

    def bind(self) -> None:
        if not self._host:  # to a socket this means every address, and it is likelier an unset variable
            self.socket.close()
            raise HandrailError(f"{self._host_flag} is empty; give an address, such as 127.0.0.1 or 0.0.0.0.")
        with self._explaining_errors():
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind((self._host, self._number))
        self._number = self.socket.getsockname()[1]

    def listen(self) -> None:
        """This can fail too: any number of sockets may bind to a port on which none listens yet."""
        with self._explaining_errors():
            self.socket.listen(socket.SOMAXCONN)
        self.socket.setblocking(False)

    def in_use_error(self) -> HandrailError:
        return HandrailError(f"Port {self._number} is in use; choose another with {self._number_flag}.")

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.socket.close()
            if error.errno == errno.EADDRINUSE:
                raise self.in_use_error() from error
            raise HandrailError(f"Cannot listen on {self.address}: {error.strerror}.") from error


def _join(host: str, number: int) -> str:
    return f"[{host}]:{number}" if ":" in host else f"{host}:{number}"
