import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from medvit.errors import MedvitError
from medvit.networks import ViT, create_model
from medvit.networks.classifier import Classifier
from medvit.networks.position import rotary_angles, rotate

SMALL = {"width": 24, "depth": 2, "heads": 2, "mlp_width": 32, "patch_size": 4}
SIZE = (8, 12, 8)


def classifier(size=SIZE, **options):
    torch.manual_seed(0)
    return create_model("vit_small", "classification", 2, 3, size, model_args=SMALL | options)


@pytest.mark.parametrize("size", [(8, 12), SIZE])
@pytest.mark.parametrize(
    "options",
    [
        {"embedding": "perceptron"},
        {"embedding": "stem"},
        {"embedding": "stem", "norm": "instance", "stem_widths": [4, 4], "stem_strides": [2, 1]},
        {"position": "rotary"},
        {"position": "both"},
        {"heads": 5, "head_dim": 6},
        {"heads": 1},
        {"qkv_bias": False},
        {"dropout": 0.5},
        {"embedding_dropout": 0.5},
        {"drop_path": 0.5},
        {"layer_scale": 0.1},
        {"norm_eps": 0.1},
        {"pool": "mean"},
        {"pool": "mean_max"},
        {"patch_size": 2},
    ],
    ids=str,
)
def test_option_changes_the_output_and_trains(options, size):
    x = torch.randn(4, 2, *size)
    network = classifier(size, **options)
    logits = network(x)
    assert logits.shape == (4, 3)
    assert not torch.allclose(logits, classifier(size)(x), atol=1e-7)
    logits.square().sum().backward()
    assert all(p.grad.isfinite().all() for p in network.parameters())
    assert torch.equal(network.eval()(x), network(x))


def test_per_axis_patches_are_a_strided_convolution():
    vit = ViT(2, SIZE, **SMALL | {"patch_size": (2, 4, 8)})
    x = torch.randn(1, 2, *SIZE)
    expected = F.conv3d(x, vit.patches.proj.weight, vit.patches.proj.bias, stride=(2, 4, 8))
    torch.testing.assert_close(vit.patches(x.movedim(1, -1)).movedim(-1, 1), expected)
    assert [state.shape for state in vit.hidden_states(x)] == [(1, 1 + 12, 24)] * 2


def test_other_input_sizes():
    vit = ViT(2, SIZE, **SMALL)
    assert [features.shape for features in vit(torch.randn(1, 2, 20, 4, 8))] == [(1, 24, 5, 1, 2)] * 2
    with pytest.raises(MedvitError, match="does not divide"):
        vit(torch.randn(1, 2, 9, 12, 8))


@pytest.mark.parametrize(("options", "projects"), [({"heads": 1}, False), ({"heads": 1, "head_dim": 8}, True)])
def test_one_full_width_head_has_no_projection(options, projects):
    assert ("backbone.blocks.0.mixer.proj.weight" in classifier(**options).state_dict()) == projects


def test_pooling_and_tanh():
    x = torch.randn(2, 2, *SIZE)
    vit = ViT(2, SIZE, **SMALL)
    tokens = vit.norm(vit.hidden_states(x)[-1])
    for pool, pooled in [("cls", tokens[:, 0]), ("mean", tokens[:, 1:].mean(1))]:
        network = Classifier(vit, 3, pool)
        torch.testing.assert_close(network(x), network.head(pooled))
    torch.testing.assert_close(classifier(tanh=True)(x), classifier()(x).tanh(), atol=1e-7, rtol=0)
    with pytest.raises(MedvitError, match="class token"):
        Classifier(ViT(2, SIZE, **SMALL, class_token=False), 3, "cls")


def test_rotary_scores_depend_on_the_offset_alone():
    torch.manual_seed(0)
    rotation = rotary_angles((3, 4, 5), 14, 0, torch.device("cpu"))
    q, k = (rotate(torch.randn(14).expand(60, -1), rotation) for _ in range(2))
    scores = (q @ k.T).reshape(3, 4, 5, 3, 4, 5)
    torch.testing.assert_close(scores[1:, 1:, 2:, 1:, 1:, 2:], scores[:-1, :-1, :-2, :-1, :-1, :-2])
    neighbours = [scores[0, 0, 0][offset].item() for offset in [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1)]]
    assert len(set(neighbours)) == 4


def test_a_decoder_needs_a_width():
    with pytest.raises(MedvitError, match="decoder_width is 0"):
        create_model("vit_small", "segmentation", 2, 3, SIZE, model_args=SMALL | {"decoder_width": 0})


@pytest.mark.parametrize(
    "options", [{}, {"position": "rotary"}, {"layer_scale": 0.1}, {"drop_path": 0.5}, {"depth": 1}], ids=str
)
def test_class_token_alone_matches_the_whole_last_block(options):
    backbone = classifier(**options).backbone.double()
    x, direction = torch.randn(4, 2, *SIZE).double(), torch.randn(4, SMALL["width"]).double()

    def token_and_gradients(encode):
        torch.manual_seed(1)
        token = encode(x)
        return token, torch.autograd.grad(token, list(backbone.parameters()), direction)

    whole = token_and_gradients(lambda x: backbone.encode(x)[2])
    torch.testing.assert_close(token_and_gradients(backbone.encode_class_token), whole)


def test_classifier_skips_the_last_blocks_other_tokens():
    network, x = classifier(depth=1).requires_grad_(False), torch.randn(1, 2, *SIZE)
    with FlopCounterMode(display=False) as short:
        network(x)
    with FlopCounterMode(display=False) as whole:
        network.backbone.encode(x)
    assert short.get_total_flops() < 0.75 * whole.get_total_flops()


@pytest.mark.parametrize("name", ["blocks.1", "blocks.1.mlp.fc1", "norm"])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_hooks_on_the_last_block_see_every_token(name, kind):
    network, seen = classifier(), []
    register = getattr(network.backbone.get_submodule(name), f"register_{kind}")
    register(lambda module, tensors, *rest: seen.append(tensors[0].shape[1]))
    network(torch.randn(1, 2, *SIZE)).sum().backward()
    assert seen == [13]
