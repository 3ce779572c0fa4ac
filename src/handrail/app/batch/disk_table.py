"""A sorted table with one row for each input, which is why it is not in memory."""

import sqlite3
from collections.abc import Iterator


class DiskTable:
    """SQLite keeps 2 MB of it in memory. Its file has no name, so even a killed job leaves none."""

    def __init__(self) -> None:
        self._rows = sqlite3.connect("", check_same_thread=False)  # any thread may resume a generator
        self._rows.execute("CREATE TABLE rows (key BLOB PRIMARY KEY, value) WITHOUT ROWID")

    def put(self, key: str, value: str = "") -> None:
        self._rows.execute("INSERT OR REPLACE INTO rows VALUES (?, ?)", (_packed(key), value))

    def get(self, key: str) -> str | None:
        row = self._rows.execute("SELECT value FROM rows WHERE key = ?", (_packed(key),)).fetchone()
        return None if row is None else str(row[0])

    def __iter__(self) -> Iterator[str]:
        for (key,) in self._rows.execute("SELECT key FROM rows ORDER BY key"):
            yield key.decode(errors="surrogatepass")

    def close(self) -> None:
        self._rows.close()


def _packed(key: str) -> bytes:
    """A file's name need not be UTF-8, which SQLite's text must."""
    return key.encode(errors="surrogatepass")
