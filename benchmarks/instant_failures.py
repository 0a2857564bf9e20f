"""A pytest plugin that prints each failure as it happens, so that a time limit cannot lose its reason."""

import os
import sys
from typing import Any


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", file=sys.__stdout__, flush=True)
