"""One rule for how a segmentation grows with its compute, from a CPU minute to a GPU day.

Compute is counted as `work`, in multiples of `UNIT_VOXELS` that `REFERENCE_MODEL` could train on. Each size is its
value at a work of 1 times a power of the work. The powers carry a patch to that of nnU-Net's largest presets in a GPU
day. Beyond 64 minutes of one core they are extrapolated.
"""

from dataclasses import dataclass

from medvit.planning.planner import MIN_VOXELS_ACROSS

REFERENCE_MODEL = "iformer_c24"
UNIT_VOXELS = 7e7  # 25 to 80 seconds of one core
MIN_WORK = 0.1

# A model, and the least work at which it is chosen.
MODELS = {"iformer_c16": 0.0, "iformer_c24": 7.0, "iformer_c32": 40.0, "iformer_c48": 1500.0, "iformer_c64": 50_000.0}
STEPS, STEPS_POWER = 800, 0.42
STEP_VOXELS, STEP_POWER = 3 * 32**3, 0.35
MAX_STEP_VOXELS = 2 * 160**3
LARGE_PATCH_VOXELS = 80**3  # of these, two make a batch, and three of smaller ones
SCAN_VOXELS, SCAN_POWER = 1.6e6, 0.5
# A patch inside a large structure never shows its edge. So the thinnest is kept to so many voxels across.
STRUCTURE_VOXELS, STRUCTURE_POWER = 10, 1 / 3
# The shortest runs learn most on a grid on which the thinnest organ is only so many voxels across.
LEAST_ACROSS, ACROSS_POWER = 2.2, 0.25
ANY_CONTRAST_COST = 16  # Shapes take longer to learn than intensities, so it gets the grid of so much less work.
MIN_CONTEXT_VOXELS = 26**3
CONTEXT_SHARE = 0.25  # of a patch's voxels


@dataclass(frozen=True)
class Scale:
    """What a work affords. Voxels are counted for cells of 2×2×2, so thick slices get half as many."""

    work: float

    @classmethod
    def of_voxels(cls, voxels: float) -> "Scale":
        return cls(max(voxels / UNIT_VOXELS, MIN_WORK))

    @classmethod
    def of_steps(cls, steps: float) -> "Scale":
        """The scale for which so many steps are the right number."""
        return cls(max((steps / STEPS) ** (1 / STEPS_POWER), MIN_WORK))

    @property
    def model(self) -> str:
        return [name for name, least in MODELS.items() if self.work >= least][-1]

    @property
    def step_voxels(self) -> float:
        return min(STEP_VOXELS * max(self.work, 1) ** STEP_POWER, MAX_STEP_VOXELS)

    @property
    def batch_size(self) -> int:
        return 2 if self.step_voxels >= 2 * LARGE_PATCH_VOXELS else 3

    def limits(self, any_contrast: bool = False) -> dict[str, float]:
        """The planner's limits, as in `PlanOverrides`."""
        work = max(self.work / ANY_CONTRAST_COST if any_contrast else self.work, 1)
        return {
            "scan_voxels": SCAN_VOXELS * work**SCAN_POWER,
            "structure_voxels": STRUCTURE_VOXELS * work**STRUCTURE_POWER,
            "least_across": min(LEAST_ACROSS * work**ACROSS_POWER, MIN_VOXELS_ACROSS),
            "context_voxels": max(CONTEXT_SHARE * self.step_voxels / self.batch_size, MIN_CONTEXT_VOXELS),
        }
