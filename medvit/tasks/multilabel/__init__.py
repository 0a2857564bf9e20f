"""Classification with several columns of yes and no."""

from medvit.tasks.multilabel.task import MultiLabel

__all__ = ["MultiLabel"]
