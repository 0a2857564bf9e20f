"""Running one job per case on several threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from medvit.console import is_first

Item = TypeVar("Item")
Result = TypeVar("Result")
MAX_THREADS = 8  # each holds a whole volume


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_cases(job: Callable[[Item], Result], items: Sequence[Item], description: str) -> list[Result]:
    console = Console()
    pool = ThreadPoolExecutor(min(count_cores(), MAX_THREADS))
    try:
        results = pool.map(job, items)
        quiet = not console.is_terminal or not is_first()
        return list(results if quiet else track(results, description, len(items), console=console, transient=True))
    finally:
        pool.shutdown(cancel_futures=True)
