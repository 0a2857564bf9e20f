"""A class for each voxel."""

from medvit.tasks.segmentation.task import Segmentation

__all__ = ["Segmentation"]
