"""Messages for the person at the terminal. Of several processes, only the first speaks."""

import os
import sys


def is_first() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: object) -> None:
    if is_first():
        print(message, flush=True)


def warn(message: object) -> None:
    if is_first():
        print(f"Warning: {message}", file=sys.stderr, flush=True)
