"""Ending a command with a short message in place of a traceback."""

import re
import signal
import sys
from types import TracebackType

from medvit.bundle.arguments import under_stock_command
from medvit.errors import MedvitError, root_cause


def explain(error: BaseException) -> tuple[str, int] | None:
    """The message and exit status for an error that the user can mend, or None for a bug."""
    cause = root_cause(error)
    if isinstance(cause, MedvitError):
        return f"Error: {cause}", cause.exit_status
    if isinstance(cause, KeyboardInterrupt):
        return "Interrupted. Run the same command again to continue.", 128 + signal.SIGINT
    if isinstance(cause, OSError) and cause.strerror:
        return f"Error: {cause.strerror}{f': {cause.filename}' if cause.filename else ''}.", 1
    # A mistake in an overridden component.
    if cause is not error and isinstance(cause, TypeError) and "argument" in str(cause):
        return f"Error in the config: {cause}.", 2
    if isinstance(cause, ImportError):
        return f"Error in the config: {cause}", 2
    if isinstance(error, ValueError) and re.search("is not defined in the config|circular references", str(error)):
        return f"Error in the config: {error}", 2
    if "Connection" in str(cause) and "gloo" in str(cause):
        return "Error: another process of this job has ended. Run the same command again to continue.", 1
    return None


def install_hook() -> None:
    """Under `python -m monai.bundle`, an error would print about a hundred lines and bury its cause."""

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        explained = explain(error)
        if explained is None:
            return sys.__excepthook__(kind, error, traceback)
        print(explained[0], file=sys.stderr, flush=True)
        raise SystemExit(explained[1])

    if under_stock_command():
        sys.excepthook = hook
