"""The one exception that users are meant to read, and helpers that word it."""

import errno
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

MAX_LISTED = 40
_REMEDIES = {
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
        "Free some space there, or put output_dir or cache_dir on another disk, and run the same command again.",
    ),
    **dict.fromkeys(
        (errno.EACCES, errno.EPERM, errno.EROFS), "Change its permissions, or choose another output_dir or cache_dir."
    ),
}


class MedvitError(ValueError):
    """Bad input. The message names the file or key and the fix; commands print it and exit."""

    exit_status = 2


class RunError(MedvitError):
    """Work that began and could not be completed."""

    exit_status = 1


class Interrupted(RunError):
    """A signal asked training to stop. The exit status is the shell's usual one for that signal."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


class FileError(RunError, OSError):
    """What the system refused, with the file and the remedy. It keeps the OSError's `errno` and `strerror`."""

    def __str__(self) -> str:
        return str(self.args[0])


def file_error(error: OSError, path: object = None) -> FileError:
    """`path` is for an error that names no file, as a full disk's does not, or only a temporary one."""
    if isinstance(error, FileError):
        return error
    place = path or error.filename
    remedy = _REMEDIES.get(error.errno or 0, "Check that path, and run the same command again.")
    found = FileError(f"{error.strerror or error}{f': {place}' if place else ''}. {remedy}")
    found.errno, found.strerror, found.filename = error.errno, error.strerror, place
    return found


@contextmanager
def naming(path: object) -> Iterator[None]:
    """An OSError in this block concerns `path`."""
    try:
        yield
    except OSError as error:
        raise file_error(error, path) from None


def in_brief(error: BaseException) -> str:
    return (" ".join(str(error).split()[:40]) or type(error).__name__)[:300].rstrip(".")


def nearest(word: object, choices: Iterable[str]) -> str:
    """A sentence, after a space, that offers the nearest choice; empty if none is near."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = get_close_matches(str(word).lower(), by_lower, n=1)
    return f" Did you mean {by_lower[near[0]]}?" if near else ""


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them if none is near."""
    choices = list(dict.fromkeys(choices))
    return nearest(word, choices).lstrip() or f"Choose from: {abridge(choices, MAX_LISTED)}."


def check_choice(key: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise MedvitError(f"{key}: {value!r} is not known. {suggest(value, choices)}")


def abridge(items: Sequence[object], most: int = 5) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def raise_problems(problems: Sequence[str], where: object) -> None:
    """Raise one error that lists the problems, if there are any."""
    if len(problems) == 1:
        raise MedvitError(problems[0])
    if problems:
        lines = "".join(f"\n  - {problem}" for problem in problems[:MAX_LISTED])
        more = f"\n  ... and {len(problems) - MAX_LISTED} more" if len(problems) > MAX_LISTED else ""
        raise MedvitError(f"{len(problems)} problems in {where}:{lines}{more}")


def root_cause(error: BaseException) -> BaseException:
    """The MedvitError that MONAI wrapped, if there is one, or else the innermost cause."""
    while not isinstance(error, MedvitError) and error.__cause__ is not None:
        error = error.__cause__
    return error


def describe_invalid(error: Any, keys: Iterable[str]) -> list[str]:
    """A sentence for each key that a pydantic ValidationError complains of."""
    sentences: dict[str, str] = {}
    for found in error.errors():
        key, reason = ".".join(map(str, found["loc"])), found["msg"].removeprefix("Value error, ").rstrip(".")
        if found["type"] == "extra_forbidden":
            sentences[key] = f"{key} is not known. {suggest(found['loc'][-1], keys)}"
        elif found["type"] == "missing":
            sentences[key] = f"{key} is missing."
        else:
            sentences[key] = f"{key} is {reprlib.repr(found['input'])}. {reason}." if key else f"{reason}."
    return list(sentences.values())
