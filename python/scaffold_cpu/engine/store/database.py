"""The store's file. Whatever goes wrong with it costs speed and one warning, and nothing else."""

import hashlib
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from platformdirs import user_cache_dir

from scaffold_cpu._native import RequestError

from .record import SampleRecord

_log = logging.getLogger("scaffold_cpu")

CACHE_VARIABLE = "SCAFFOLD_CPU_CACHE"
LIMIT_VARIABLE = "SCAFFOLD_CPU_STORE_BYTES"
FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"scpu", "big")
_DEFAULT_LIMIT = 1 << 30
_LEAST_LIMIT = 1 << 16
# One record may take this share of the store.
_LARGEST_SHARE = 1 / 16
# Enough for a reward model's scores. A vocabulary's logits would soon flush every sample.
_MOST_LOGIT_BYTES = 16 << 10
# A server's run never ends, so what it has used is spared only for this long.
_RUN_SECONDS = 7 * 24 * 3600
_BUSY_SECONDS = 2.0
_SMALLEST_DATABASE_BYTES = 512
# A new row gets the highest id, so the lowest is the oldest.
_SCHEMA = """CREATE TABLE samples (
    id INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, progress INTEGER NOT NULL,
    checksum BLOB NOT NULL, record BLOB NOT NULL
)"""


class _Unusable(Exception):
    """The file must be left alone."""


_FAULTS = (sqlite3.Error, OSError, MemoryError, UnicodeError, _Unusable)


class Database:
    """Records by key. Thread-safe, and any number of processes may share the file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Checks the settings, and touches nothing yet."""
        name = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not isinstance(name, str) or not name or "\0" in name:
            raise RequestError(f"sample_store must be the path of a file, not {path!r}")
        self._path = Path(os.path.expanduser(name)).absolute()
        self._limit = _size_limit()
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None
        self._closed = self._warned = False
        # Once a lock has outlasted the timeout, nothing waits for it until a write succeeds.
        self._waits_for_locks = True
        # The keys that this run has read or written, and the last row that eviction has passed.
        self._used: set[bytes] = set()
        self._passed, self._used_until = 0, time.monotonic() + _RUN_SECONDS

    def warn(self, cause: object) -> None:
        if not self._warned:
            self._warned = True
            message = "sample store %s: %s. Results are unaffected, but may be computed again"
            _log.warning(message, self._path, cause)

    def open(self, version: str) -> None:
        """Samples hold for one `version` of the arithmetic. If the file has others, say so once."""
        with self._forgiving():
            if (connection := self._connected()) is None or self._warned:
                return
            connection.execute("CREATE TABLE IF NOT EXISTS arithmetic (version TEXT PRIMARY KEY)")
            if (version,) in connection.execute("SELECT version FROM arithmetic").fetchall():
                return
            # Counted first, since another process of this version may be about to add its own.
            old = connection.execute("SELECT count(*) FROM samples").fetchall()[0][0]
            added = connection.execute("INSERT OR IGNORE INTO arithmetic VALUES (?)", [version])
            if added.rowcount and old:
                self.warn(f"its {old} samples are of another release, and are kept but not used")
                self._warned = False  # That is no fault, so one may still be told.

    def read(self, key: bytes) -> SampleRecord | None:
        with self._forgiving():
            if (connection := self._connected()) and (row := self._sound_row(connection, key)):
                self._used.add(key)
                return SampleRecord.decode(row[1])
        return None

    def write(self, records: Mapping[bytes, SampleRecord]) -> None:
        """Once this returns, killing the process does not lose them."""
        with self._forgiving():
            if (connection := self._connected()) is None:
                return
            largest = self._limit * _LARGEST_SHARE
            rows = [
                (key, record.progress, record.encode())
                for key, record in records.items()
                if record.logit_bytes <= _MOST_LOGIT_BYTES
            ]
            with _transaction(connection):
                if _bytes_in_use(connection) > self._limit:
                    # It was filled under a higher limit, which this shell may merely lack.
                    self.warn(f"it holds more than {LIMIT_VARIABLE} allows, so nothing is added")
                    return
                for key, progress, data in rows:
                    # Another process may have taken the sample further.
                    old = self._sound_row(connection, key)
                    if len(data) <= largest and (old is None or old[0] < progress):
                        row = (key, progress, _checksum(key, progress, data), data)
                        connection.execute("REPLACE INTO samples VALUES (NULL, ?, ?, ?, ?)", row)
                        self._used.add(key)
                if not self._make_space(connection):
                    connection.rollback()
                    self.warn(
                        f"this run does not fit in {self._limit} bytes (see {LIMIT_VARIABLE})"
                    )
            self._set_waiting(True)

    def close(self) -> None:
        with self._forgiving():
            connection, self._connection, self._closed = self._connection, None, True
            if connection is not None:
                connection.close()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except _FAULTS as error:
                self._closed |= isinstance(error, _Unusable)
                hint = " (delete the file to start afresh)" if "malformed" in str(error) else ""
                self.warn(f"{error}{hint}")
                self._set_waiting(False)

    def _set_waiting(self, waits: bool) -> None:
        if waits != self._waits_for_locks and self._connection is not None:
            milliseconds = int(waits * _BUSY_SECONDS * 1000)
            self._connection.execute(f"PRAGMA busy_timeout = {milliseconds}")
        self._waits_for_locks = waits

    def _sound_row(self, connection: sqlite3.Connection, key: bytes) -> tuple[int, bytes] | None:
        query = "SELECT progress, checksum, record FROM samples WHERE key = ?"
        for progress, checksum, data in connection.execute(query, (key,)).fetchall():
            if isinstance(data, bytes) and checksum == _checksum(key, progress, data):
                return progress, data
            self.warn("a sample in it is damaged")
        return None

    def _make_space(self, connection: sqlite3.Connection) -> bool:
        """Drop the oldest samples that this run has not used. False if that is not enough.

        Otherwise a run that is a little too large would evict each sample just before its repeat.
        """
        if time.monotonic() > self._used_until:
            self._used, self._passed = set(), 0
            self._used_until = time.monotonic() + _RUN_SECONDS
        following = "SELECT id, key FROM samples WHERE id > ? ORDER BY id LIMIT 1"
        while _bytes_in_use(connection) > self._limit:
            if not (found := connection.execute(following, [self._passed]).fetchall()):
                return False
            self._passed, key = found[0]
            if key not in self._used:
                connection.execute("DELETE FROM samples WHERE id = ?", [self._passed])
        return True

    def _connected(self) -> sqlite3.Connection | None:
        if self._connection is None and not self._closed:
            self._connection = self._connect()
        return self._connection

    def _connect(self) -> sqlite3.Connection:
        path = self._path
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # It holds users' prompts. SQLite gives its other files the same mode.
            path.touch(0o600)
        # SQLite would take a file of one byte for an empty one.
        elif not path.is_file() or 0 < path.stat().st_size < _SMALLEST_DATABASE_BYTES:
            raise _Unusable("it is not a sample store, so it is left alone")
        elif not os.access(path, os.W_OK):
            self.warn("it is read-only")
            return self._open_to_read()
        elif path == default_store_path().absolute():
            with suppress(OSError):  # 0.1 left it open to other users.
                path.chmod(0o600)
        try:
            return self._open("mode=rwc")
        except sqlite3.OperationalError as error:
            # The disk may be full, or the folder may refuse the log. A lock is worth another try.
            if "locked" in str(error):
                raise
            self.warn(error)
            return self._open_to_read()

    def _open_to_read(self) -> sqlite3.Connection:
        # With no write-ahead log there, `ro` would need to create one.
        log = Path(f"{self._path}-wal")
        return self._open("mode=ro" if log.exists() and log.stat().st_size else "immutable=1")

    def _open(self, mode: str) -> sqlite3.Connection:
        timeout = self._waits_for_locks * _BUSY_SECONDS
        connection = sqlite3.connect(
            # In `as_uri`, a network share would become a host, which SQLite refuses.
            f"file:{quote(bytes(self._path), safe='')}?{mode}",
            timeout=timeout,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        try:
            _create_if_empty(connection)
            _require_our_format(connection)
            if mode == "mode=rwc":
                _log_ahead(connection, timeout, self._limit)
        except BaseException:
            connection.close()
            raise
        return connection


def default_store_path() -> Path:
    """The store that `eval` uses unless it is told otherwise."""
    folder = os.environ.get(CACHE_VARIABLE) or user_cache_dir("scaffold_cpu", appauthor=False)
    return Path(os.path.expanduser(folder), "samples.sqlite")


def _bytes_in_use(connection: sqlite3.Connection) -> int:
    pages = _pragma(connection, "page_count") - _pragma(connection, "freelist_count")
    return pages * _pragma(connection, "page_size")


def _size_limit() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_LIMIT)
    if not text.isdecimal() or int(text) < _LEAST_LIMIT:
        raise RequestError(f"{LIMIT_VARIABLE} must be {_LEAST_LIMIT} or more bytes, not {text!r}")
    return int(text)


def _checksum(key: bytes, progress: object, data: bytes) -> bytes:
    return hashlib.sha256(b"%b %a %b" % (key, progress, data)).digest()[:8]


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    return int(connection.execute(f"PRAGMA {name}").fetchall()[0][0])


@contextmanager
def _transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


def _create_if_empty(connection: sqlite3.Connection) -> None:
    if _pragma(connection, "page_count"):
        return
    with _transaction(connection):
        # Another process may have got here first.
        if not _pragma(connection, "schema_version"):
            connection.execute(_SCHEMA)
            connection.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _require_our_format(connection: sqlite3.Connection) -> None:
    if _pragma(connection, "application_id") != _APPLICATION_ID:
        raise _Unusable("it is not a sample store, so it is left alone")
    if (version := _pragma(connection, "user_version")) != FORMAT_VERSION:
        raise _Unusable(f"its format is version {version}, and this release reads {FORMAT_VERSION}")


def _log_ahead(connection: sqlite3.Connection, timeout: float, limit: int) -> None:
    """With a write-ahead log, readers never wait, and a commit does not wait for the disk."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            break
        except sqlite3.OperationalError:
            # This statement does not wait for a lock by itself.
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.01)
    connection.execute("PRAGMA synchronous = NORMAL")
    pages = min(1000, limit // 4 // _pragma(connection, "page_size"))
    connection.execute(f"PRAGMA wal_autocheckpoint = {pages}").fetchall()
