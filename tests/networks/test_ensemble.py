import pytest
import torch
from torch import nn

from medvit.networks.ensemble import Ensemble, FlipAverage, mean_logits


def probabilities(logits, sigmoid):
    return logits.sigmoid() if sigmoid else logits.softmax(1)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_ensemble_averages_the_probabilities_of_separate_members(sigmoid):
    members = [nn.Conv3d(1, 3, 1) for _ in range(3)]
    ensemble = Ensemble(nn.Conv3d(1, 3, 1), 3, sigmoid)
    ensemble.load_state_dict({f"members.{i}.{k}": v for i, m in enumerate(members) for k, v in m.state_dict().items()})
    x = 3 * torch.randn(2, 1, 3, 4, 5)
    expected = sum(probabilities(member(x), sigmoid) for member in members) / 3
    torch.testing.assert_close(probabilities(ensemble(x), sigmoid), expected)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_confident_logits_stay_finite(sigmoid):
    logits = torch.tensor([[500.0, -500.0]])
    assert mean_logits([logits, logits], sigmoid).isfinite().all()


@pytest.mark.parametrize("sigmoid", [False, True])
def test_flipped_segmentations_are_flipped_back(sigmoid):
    network, x = nn.Conv3d(1, 2, 3, padding=1), torch.randn(2, 1, 3, 4, 5)
    views = [probabilities(network(x.flip(dims)), sigmoid).flip(dims) for dims in [(), (2,), (4,), (2, 4)]]
    torch.testing.assert_close(probabilities(FlipAverage(network, [0, 2], sigmoid)(x), sigmoid), sum(views) / 4)


def test_a_classifier_becomes_invariant_to_the_chosen_flips_alone():
    torch.manual_seed(0)
    network, x = FlipAverage(nn.Sequential(nn.Flatten(), nn.Linear(60, 3)), [1]), torch.randn(2, 1, 3, 4, 5)
    torch.testing.assert_close(network(x.flip(3)), network(x))
    assert not torch.allclose(network(x.flip(2)), network(x), atol=1e-3)
