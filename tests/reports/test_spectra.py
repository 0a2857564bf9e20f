import numpy as np
import pytest
import torch

from medvit.networks import create_model
from medvit.reports.spectra import radial_spectrum, spectra


def wave(shape, cycles):
    phase = sum(count * axis / size for count, axis, size in zip(cycles, np.indices(shape), shape, strict=True))
    return torch.tensor(np.cos(2 * np.pi * phase), dtype=torch.float32)[None]


@pytest.mark.parametrize(
    ("shape", "cycles", "frequency"),
    [((20, 20, 20), (3, 4, 0), 0.25), ((32, 15, 8), (0, 0, 3), 0.375), ((16, 16, 1), (0, 2, 0), 0.125)],
)
def test_a_sinusoid_peaks_at_its_frequency(shape, cycles, frequency):
    frequencies, amplitudes = radial_spectrum(wave(shape, cycles))
    assert frequencies[amplitudes.argmax()] == frequency


def test_an_impulse_and_a_blank_are_flat():
    features = torch.zeros(40, 9, 8, 7)
    assert radial_spectrum(features)[1].tolist() == [0] * 5
    features[-1, 3, 2, 1] = 5
    assert radial_spectrum(features)[1] == pytest.approx(0, abs=1e-5)


def test_a_vit_passes_a_sinusoid_on():
    torch.manual_seed(0)
    shape = (64, 16, 16)
    network = create_model("vit_small", "segmentation", img_size=shape, patch_size=4, width=24, heads=2, mlp_width=24)
    curves = spectra(network, wave(shape, (3, 0, 0))[None])
    assert list(curves) == ["block 1", "block 5", "block 8", "block 12"]
    for frequencies, amplitudes in curves.values():
        assert frequencies[1:][amplitudes[1:].argmax()] == 3 / 16


def test_an_iformers_pooled_attention_holds_less_fine_detail_than_its_convolution():
    torch.manual_seed(0)
    curves = spectra(create_model("iformer_tiny", img_size=(32, 32, 32)), torch.randn(1, 1, 32, 32, 32))
    paths = ("", "/conv", "/maxpool", "/attention")
    assert list(curves) == [f"stage {stage}{path}" for stage in (1, 2, 3) for path in paths]  # stage 4 is one position
    assert curves["stage 1/attention"][1, -1] < curves["stage 1/conv"][1, -1] - 1
