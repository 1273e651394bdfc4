"""Read files as people save them, and write files so that a crash loses nothing."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from ceiling_scout.utils.errors import ScoutError
from ceiling_scout.utils.text import decode_text

MIB = 2**20


def first_bytes(path: Path, count: int) -> bytes:
    """To tell a file's kind: without NULs, so that UTF-16 matches too. Empty for a pipe or an unreadable path."""
    try:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(count).replace(b"\0", b"")
    except OSError:
        return b""


def read_text(path: Path, limit_bytes: int = 64 * MIB, noun: str = "text file") -> str:
    """Without its BOM, and with plain newlines."""
    return decode_file(path, limit_bytes, noun)[1].replace("\r\n", "\n").replace("\r", "\n")


def decode_file(path: Path, limit_bytes: int, noun: str = "text file") -> tuple[bytes, str, str]:
    """Its bytes, its text with the line ends as they are, and its encoding."""
    try:
        with path.open("rb") as file:
            raw = file.read(limit_bytes + 1)
    except OSError as error:
        raise ScoutError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(raw) > limit_bytes:
        raise ScoutError(f"{path} is over the limit of {limit_bytes / MIB:g} MiB. Check that it is the right file.")
    if (decoded := decode_text(raw)) is None:
        raise ScoutError(f"{path} is not a {noun} (it is not UTF-8, UTF-16 or Windows-1252). Check the file.")
    return raw, *decoded


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace the file whole or not at all."""
    data = content.encode() if isinstance(content, str) else content
    try:
        if path.is_char_device() or path.is_fifo():  # /dev/stdout and the like must not be replaced
            path.write_bytes(data)
        else:
            _replace(path.resolve(), data)
    except OSError as error:
        raise ScoutError(f"Cannot write {path}: {error.strerror}. Choose another path or free some space.") from error


def check_writable(path: Path) -> None:
    """Before long work, so that its result is not lost to a mistyped path."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise ScoutError(f"Cannot write a file at {path}. Choose another path.")


def _replace(target: Path, data: bytes) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.parent / f".{secrets.token_hex(8)}.draft"
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def file_lock(path: Path, timeout_s: float, on_wait: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Processes and threads take turns. The lock goes when its holder does. Raises TimeoutError or another OSError."""
    from filelock import FileLock, Timeout  # it imports asyncio, which only those who lock should wait for

    lock = FileLock(path)
    try:
        lock.acquire(timeout=min(timeout_s, 1))
    except Timeout:
        on_wait()
        lock.acquire(timeout=timeout_s)
    try:
        yield
    finally:
        lock.release()


def cache_dir() -> Path:
    """For what can be measured or fetched again."""
    return Path(os.environ.get("CEILING_SCOUT_CACHE") or platformdirs.user_cache_dir("ceiling-scout"))


def data_dir() -> Path:
    """For what the user would miss."""
    return Path(os.environ.get("CEILING_SCOUT_DATA") or platformdirs.user_data_dir("ceiling-scout"))
