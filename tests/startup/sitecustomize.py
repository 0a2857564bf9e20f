"""Runs first in each Python process that a test starts, and takes a quarter off the time to import MONAI."""

import gc
import sys

sys.modules["transformers"] = None  # MONAI imports it if it can, and medvit must work without it
gc.set_threshold(100_000)
