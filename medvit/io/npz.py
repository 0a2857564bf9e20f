"""Arrays in an `.npz` archive, read a row at a time."""

import math
import shutil
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from medvit.errors import MedvitError, naming

MAX_ARRAY_BYTES = 32 * 2**30

_LOCK = threading.Lock()


def array_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Each array's shape, from its header alone."""
    shapes = {}
    with _open(path) as archive:
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as member:
                    shapes[name.removesuffix(".npy")] = _header(member)[0]
    return shapes


def open_array(path: Path, name: str) -> np.ndarray:
    """A read-only map of the array, which is unpacked once into an unnamed temporary file and not into memory."""
    status = path.stat()
    with _LOCK:
        return _unpack(path, name, (status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=6)
def _unpack(path: Path, name: str, version: tuple[int, int]) -> np.ndarray:
    with _open(path) as archive, archive.open(f"{name}.npy") as member, tempfile.TemporaryFile() as unpacked:
        shape, fortran, dtype = _header(member)
        if dtype.hasobject:
            raise MedvitError(f"{path}: {name} holds Python objects. Save it as an array of numbers.")
        if max(math.prod(shape) * dtype.itemsize, archive.getinfo(f"{name}.npy").file_size) > MAX_ARRAY_BYTES:
            raise MedvitError(f"{path}: {name} is larger than {MAX_ARRAY_BYTES >> 30} GiB, the limit for one array.")
        with naming(f"{tempfile.gettempdir()} (TMPDIR), unpacking {path}"):
            shutil.copyfileobj(member, unpacked)
            unpacked.flush()
        return np.memmap(unpacked, dtype=dtype, mode="r", shape=shape, order="F" if fortran else "C")


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return npy.read_array_header_1_0(member) if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0(member)


@contextmanager
def _open(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except MedvitError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, ValueError) as error:
        raise MedvitError(f"{path} cannot be read as an .npz archive: {error}.") from error
