"""One of several classes for each scan."""

from medvit.tasks.classification.task import Classification

__all__ = ["Classification"]
