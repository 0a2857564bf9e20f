import math

import torch
from hypothesis import given
from hypothesis import strategies as st

from medvit.networks import create_model, size_multiple
from medvit.networks.grids import halvings

sizes = st.tuples(*[st.integers(1, 300)] * 3)
spacings = st.tuples(*[st.floats(0.2, 10)] * 3)


def test_a_thick_axis_waits():
    assert halvings((128, 128, 16), (1, 1, 5), 4) == [(2, 2, 1), (2, 2, 1), (2, 2, 2), (2, 2, 2)]
    assert halvings((96, 96, 8), (1, 1, 1), 3) == [(2, 2, 2), (2, 2, 2), (2, 2, 1)]


@given(sizes, spacings)
def test_halvings_take_the_finest_axes_and_leave_a_grid(size, spacing):
    grid, step = list(size), list(spacing)
    for stride in halvings(size, spacing, 6):
        halved = [step[axis] for axis in range(3) if stride[axis] == 2]
        waiting = [step[axis] for axis in range(3) if stride[axis] == 1 and grid[axis] >= 4]
        assert bool(halved) == (max(grid) >= 4)
        assert not halved or max(halved) < 2 * min(halved) <= min(waiting, default=math.inf)
        grid = [math.ceil(n / s) for n, s in zip(grid, stride, strict=True)]
        step = [mm * s for mm, s in zip(step, stride, strict=True)]
        assert all(n >= min(2, first) for n, first in zip(grid, size, strict=True))


@given(sizes, spacings)
def test_axis_order_does_not_matter(size, spacing):
    assert halvings(size[::-1], spacing[::-1], 5) == [stride[::-1] for stride in halvings(size, spacing, 5)]


@given(
    st.sampled_from(["iformer_tiny", "vit_tiny"]),
    st.sampled_from(["segmentation", "classification"]),
    st.tuples(*[st.integers(1, 4)] * 3),
    spacings,
)
def test_networks_take_any_planned_halvings(name, task, counts, spacing):
    size = tuple(n * unit for n, unit in zip(counts, size_multiple(name, task, longest=32), strict=True))
    network = create_model(name, task, 1, 2, size, halvings(size, spacing, 6)).eval()
    with torch.no_grad():
        assert network(torch.zeros(1, 1, *size)).shape == ((1, 2, *size) if task == "segmentation" else (1, 2))
