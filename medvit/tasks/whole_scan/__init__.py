"""What the tasks that answer once for a whole scan share. It is no task itself."""

from medvit.tasks.whole_scan.columns import ColumnScorer, ColumnTask, MaskedLoss
from medvit.tasks.whole_scan.task import WholeScanTask

__all__ = ["ColumnScorer", "ColumnTask", "MaskedLoss", "WholeScanTask"]
