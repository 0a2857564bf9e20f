"""Keeps the names of released versions working. Nothing else in the code knows of them."""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from medvit.released.names import HOMES, RENAMED

_ORIGINALS: dict[tuple[ModuleType, str], Any] = {}


def _locate(module: str, name: str) -> tuple[ModuleType, str] | None:
    if new := RENAMED.get(f"{module}.{name}".removeprefix("medvit.")):
        home, _, name = new.rpartition(".")
        return importlib.import_module(f"medvit.{home}"), name
    homes = HOMES[module.removeprefix("medvit.")].split() if not name.startswith("__") else []
    modules = (importlib.import_module(f"medvit.{home}") for home in homes)
    return next(((home, name) for home in modules if name in vars(home)), None)


class _Forwarding(ModuleType):
    """A name that it lacks is read, and patched, where it now lives."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            homes = [importlib.import_module(f"medvit.{home}") for home in HOMES[self.__name__[7:]].split()]
            renamed = [old.rpartition(".")[2] for old in RENAMED if old.rpartition(".")[0] == self.__name__[7:]]
            return [key for home in (self, *homes) for key in vars(home) if key[0] != "_"] + renamed
        if found := _locate(self.__name__, name):
            return getattr(*found)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        found = None if name in vars(self) else _locate(self.__name__, name)
        if found is None:
            return super().__setattr__(name, value)
        _ORIGINALS.setdefault(found, getattr(*found))
        setattr(*found, value)

    def __delattr__(self, name: str) -> None:
        """This is how mocks undo a patch of a name that was not the module's own."""
        found = None if name in vars(self) else _locate(self.__name__, name)
        setattr(*found, _ORIGINALS.pop(found)) if found and found in _ORIGINALS else super().__delattr__(name)


class _Loader(SourceFileLoader):
    """Without a path, the module is gone, and only forwards."""

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        module.__class__ = _Forwarding


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith("medvit.") or name.removeprefix("medvit.") not in HOMES:
            return None
        spec = PathFinder.find_spec(name, path)
        spec = spec if spec and spec.origin else ModuleSpec(name, None)
        spec.loader = _Loader(name, spec.origin or "")
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
