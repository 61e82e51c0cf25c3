"""The disk cache of compiled programs and kernels.

An entry's name is a hash of all that it depends on, including xlapy's own code and the versions
of its tools, so an entry is never stale. It starts with a checksum and appears by a rename, so a
damaged or half-written one is a miss. Entries hold machine code and pickles: the folder is
private to its user, and is not used if anyone else could write to it.
"""

from __future__ import annotations

import getpass
import hashlib
import os
import pickle
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import platformdirs

TOOLS = (
    "numpy ml_dtypes networkx jaxlib numba llvmlite "
    "numba-cuda cuda-toolkit nvidia-nvvm nvidia-nvjitlink"
)
MAX_BYTES = 2 << 30
_DIGEST_BYTES = 32

_unlisted: dict[Path, int] = {}  # The bytes that this process has stored since it last evicted.


def directory() -> Path:
    root = Path(os.environ.get("XLAPY_CACHE_DIR") or platformdirs.user_cache_dir("xlapy"))
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    return root.expanduser() / f"entries-{user}"


@cache
def _compiler_version() -> bytes:
    digest = hashlib.sha256(sys.version.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.[pl][yl]")):
        digest.update(path.read_bytes())
    for tool in TOOLS.split():
        digest.update(repr([found.version for found in metadata.distributions(name=tool)]).encode())
    return digest.digest()


def key(*parts: object) -> str:
    """A name for whatever is determined by the `repr` of `parts`."""
    return hashlib.sha256(_compiler_version() + ascii(parts).encode()).hexdigest()


def _is_private(folder: Path) -> bool:
    status = folder.stat()
    return not hasattr(os, "getuid") or (
        status.st_uid == os.getuid() and not status.st_mode & 0o022
    )


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def load(name: str) -> Any:
    """The stored value, or `None`."""
    folder = directory()
    with suppress(OSError):
        blob = (folder / name).read_bytes() if _is_private(folder) else b""
        if blob[:_DIGEST_BYTES] == _checksum(name, blob[_DIGEST_BYTES:]):
            with suppress(OSError):
                os.utime(folder / name)  # Eviction goes by last use.
            return pickle.loads(blob[_DIGEST_BYTES:])
    return None


def store(name: str, value: Any) -> None:
    """Stores a value if the disk allows. A cache that cannot be written only costs time."""
    folder, payload = directory(), pickle.dumps(value)
    with suppress(OSError):
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        if _is_private(folder) and len(payload) < MAX_BYTES // 2:
            handle, temporary = tempfile.mkstemp(dir=folder)
            try:
                with open(handle, "wb") as file:
                    file.write(_checksum(name, payload) + payload)
                os.replace(temporary, folder / name)
            finally:
                Path(temporary).unlink(missing_ok=True)
            _count(folder, len(payload))


def _count(folder: Path, added: int) -> None:
    """Listing a large cache takes long, so a process evicts at first and then only now and then."""
    _unlisted[folder] = _unlisted.get(folder, MAX_BYTES) + added
    if _unlisted[folder] > MAX_BYTES // 32:
        _unlisted[folder] = 0
        evict(MAX_BYTES)


def entries() -> list[tuple[Path, os.stat_result]]:
    """Least recently used first."""
    found = []
    for path in directory().glob("*"):
        with suppress(OSError):  # Another process may be evicting too.
            found.append((path, path.stat()))
    return sorted(found, key=lambda entry: entry[1].st_mtime)


def evict(down_to: int) -> None:
    listed = entries()
    total = sum(status.st_size for _, status in listed)
    for path, status in listed:
        if total <= down_to and down_to:
            break
        with suppress(OSError):
            path.unlink()
        total -= status.st_size
