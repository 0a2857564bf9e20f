import pytest
import torch
import torch.nn.functional as F

from medvit.networks import inflate


@pytest.mark.parametrize(("patch", "mode"), [((4, 5), "bilinear"), ((12, 9), "area")])
def test_a_fitted_kernel_sees_the_patch_at_the_trained_size(patch, mode):
    kernel, x = torch.randn(3, 2, 6, 6), torch.randn(1, 2, *patch, 3)
    expected = F.conv2d(F.interpolate(x.mean(-1), (6, 6), mode=mode), kernel)
    fitted = inflate.fit_patch(kernel, (*patch, 3))
    torch.testing.assert_close(F.conv3d(x, fitted)[..., 0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("trained", "channels"), [(3, 1), (1, 4), (3, 2)])
def test_identical_channels_give_the_trained_response(trained, channels):
    kernel, x = torch.randn(3, trained, 3, 3), torch.randn(1, 1, 5, 5)
    fitted = F.conv2d(x.repeat(1, channels, 1, 1), inflate.fit_channels(kernel, channels))
    torch.testing.assert_close(fitted, F.conv2d(x.repeat(1, trained, 1, 1), kernel))
