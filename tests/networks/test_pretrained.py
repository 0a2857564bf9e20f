import argparse
import json
import re

import huggingface_hub
import pytest
import torch
import torch.nn.functional as F
import yaml
from monai.networks import nets
from safetensors.torch import save_file

from medvit.errors import MedvitError
from medvit.networks import Ensemble, create_model
from medvit.networks.pretrained import load_pretrained

VIT = {"width": 48, "depth": 2, "heads": 4, "mlp_width": 64, "patch_size": 4}
STEM_VIT = VIT | {"embedding": "stem", "position": "both", "patch_size": 8}
IFORMER = {"depths": [1, 1, 2, 1], "widths": [48, 64, 96, 128], "heads": [1, 1, 2, 2, 3], "stem_widths": [24, 48]}
UNETR = {"hidden_size": 48, "mlp_dim": 64, "num_heads": 4, "feature_size": 4}


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def save(tmp_path):
    def write(weights, name="weights.pt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        torch.save(weights if isinstance(weights, dict) else weights.state_dict(), tmp_path / name)
        return str(tmp_path / name)

    return write


def trained(network):
    """No bias is left at 0 and no scale at 1, so that a tensor in the wrong place shows."""
    for parameter in network.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))
    return network.eval()


def vit(task="classification", channels=2, classes=3, size=(8, 8, 8), **options):
    return create_model("vit_small", task, channels, classes, size, model_args=VIT | options).eval()


def iformer(task="classification", channels=2, classes=3, size=(32, 32, 32), **options):
    return create_model("iformer_small", task, channels, classes, size, model_args=IFORMER | options).eval()


def monai_vit(size=(8, 8, 8), channels=2, **options):
    options = {"classification": True, "num_classes": 3, "spatial_dims": len(size)} | options
    return trained(nets.ViT(channels, size, 4, 48, 64, 2, 4, **options))


def assert_within(actual, expected, tolerance):
    assert actual.shape == expected.shape
    difference = (actual - expected).abs().max().item()
    print(f"largest difference {difference:.1e}")
    assert difference < tolerance


# MONAI


@pytest.mark.parametrize("size", [(8, 12), (8, 16, 12)])
@pytest.mark.parametrize("theirs", ["conv", "perceptron"])
@pytest.mark.parametrize("ours", ["conv", "perceptron"])
def test_monai_vit_outputs_and_hidden_states(save, size, theirs, ours):
    reference = monai_vit(size, proj_type=theirs, qkv_bias=ours == "conv")
    network = vit(size=size, embedding=ours, tanh=True)
    report = load_pretrained(network, save(reference))
    x = torch.randn(2, 2, *size)
    logits, hidden = reference(x)
    assert_within(network(x), logits, 1e-5)
    assert_within(torch.stack(network.backbone.hidden_states(x)), torch.stack(hidden), 1e-5)
    assert report.new == ()
    assert all("cross_attn" in key for key in report.unused)


def test_old_monai_vit_into_a_network_with_layer_scale_and_raw_logits(save):
    reference, network, x = monai_vit(), vit(layer_scale=0.1), torch.randn(2, 2, 8, 8, 8)
    stale = {f"blocks.{i}.cross_attn.to_q.weight": torch.randn(48, 48) for i in range(2)}
    report = load_pretrained(network, save(reference.state_dict() | stale))
    assert_within(network(x).tanh(), reference(x)[0], 1e-5)
    assert set(stale) < set(report.unused)
    assert report.resized == ()
    assert "tanh: true" in str(report)
    assert "head count" in str(report)


@pytest.mark.parametrize("embedding", ["conv", "perceptron"])
def test_unetr_encoder_into_a_segmenter(save, embedding):
    reference = trained(nets.UNETR(2, 3, (32, 32, 32), proj_type=embedding, **UNETR))
    network = vit("segmentation", size=(32, 32, 32), depth=12, patch_size=16)
    report = load_pretrained(network, save(reference))
    x = torch.randn(1, 2, 32, 32, 32)
    assert_within(network.forward_features(x)[-1].flatten(2).mT, reference.vit(x)[0], 1e-4)
    assert not any(key.startswith("backbone.") for key in report.new)
    assert "head.weight" in report.new


@pytest.mark.parametrize(("theirs", "prefix"), [("conv", ""), ("perceptron", ""), ("conv", "vit.")])
def test_unetr_baseline_takes_unetr_and_vit_at_another_size(save, theirs, prefix):
    reference = trained(nets.UNETR(1, 2, (32, 32, 32), proj_type=theirs, **UNETR))
    weights = reference.get_submodule(prefix.rstrip(".")).state_dict()
    weights = {key: value for key, value in weights.items() if "cross_attn" not in key}
    network = create_model("unetr", "segmentation", 2, 3, (32, 32, 32), model_args=UNETR).eval()
    report = load_pretrained(network, save(weights))
    x = torch.randn(1, 1, 32, 32, 32)
    assert_within(network.vit(x.repeat(1, 2, 1, 1, 1))[0], reference.vit(x)[0], 1e-4)
    assert ("decoder2.transp_conv.conv.weight" in report.new) == bool(prefix)
    larger = create_model("unetr", "segmentation", 1, 2, (48, 32, 16), model_args=UNETR)
    assert "vit.patch_embedding.position_embeddings" in load_pretrained(larger, save(weights)).resized


@pytest.mark.parametrize(
    ("name", "task", "options"),
    [
        ("unetr", "segmentation", UNETR),
        ("swinunetr", "segmentation", {"feature_size": 12, "depths": [1] * 4, "window_size": 2}),
        ("dynunet", "segmentation", {"filters": [4, 4, 8]}),
        ("segresnet", "segmentation", {"init_filters": 8}),
        ("densenet121", "classification", {"block_config": [1] * 4}),
        ("resnet18", "classification", {"widen_factor": 0.125}),
    ],
)
@pytest.mark.slow
def test_baseline_with_other_channels_and_classes(save, name, task, options):
    def build(channels, classes):
        return create_model(name, task, channels, classes, (64, 32, 32), model_args=options).eval()

    reference, network, x = trained(build(1, 2)), build(3, 2), torch.randn(1, 1, 64, 32, 32)
    source = save(reference)
    assert load_pretrained(network, source).new == ()
    assert_within(network(x.repeat(1, 3, 1, 1, 1)), reference(x), 1e-3)
    assert len(load_pretrained(build(1, 5), source).new) == 2
    with pytest.raises(MedvitError, match="model"):
        load_pretrained(iformer(), source)
    with pytest.raises(MedvitError, match="Set model: iformer_small"):
        load_pretrained(network, save(iformer()))


def test_dynunet_with_other_strides_and_another_baseline(save):
    source = save(create_model("dynunet", filters=[4, 4, 8]))
    report = load_pretrained(create_model("dynunet", halvings=[(2, 2, 1), 2], filters=[4, 4, 8]), source)
    assert report.new
    assert all("transp_conv" in key for key in report.new)
    for other in (create_model("dynunet", filters=[4, 4, 8, 8]), create_model("segresnet")):
        with pytest.raises(MedvitError, match="Set model and model_args"):
            load_pretrained(other, source)


# Hugging Face


def reachable(name):
    try:
        for file in ("config.json", "model.safetensors"):
            huggingface_hub.hf_hub_download(name, file)
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    return name


@pytest.mark.slow
def test_real_dinov2_in_2d_and_inflated():
    transformers = pytest.importorskip("transformers")

    name = reachable("facebook/dinov2-small")
    reference, x = transformers.Dinov2Model.from_pretrained(name).eval(), torch.randn(1, 3, 224, 224)
    expected = reference(x).last_hidden_state
    for options in ({}, {"layer_scale": 1.0}):
        network = create_model("vit_small", "classification", 3, 2, (224, 224), patch_size=14, **options).eval()
        assert load_pretrained(network, name).new == ("head.weight", "head.bias")
        assert_within(network.backbone.norm(network.backbone.hidden_states(x)[-1]), expected, 1e-4)

    # One layer of patches of 7 on a grey volume sees what patches of 14 see on its enlarged mean slice.
    volume = torch.randn(1, 1, 4, 4, 5).repeat_interleave(7, 2).repeat_interleave(7, 3)
    image = volume.mean(-1).repeat_interleave(2, 2).repeat_interleave(2, 3).repeat(1, 3, 1, 1)
    network = create_model("vit_small", "classification", 1, 2, (28, 28, 5), patch_size=(7, 7, 5)).eval()
    report = load_pretrained(network, name)
    assert report.resized == ("backbone.patches.proj.weight", "backbone.position.table")
    features = network.backbone.norm(network.backbone.hidden_states(volume)[-1])
    assert_within(features, reference(image).last_hidden_state, 1e-3)


@pytest.mark.slow
def test_real_vit_base():
    transformers = pytest.importorskip("transformers")

    name = reachable("google/vit-base-patch16-224")
    reference, x = transformers.ViTForImageClassification.from_pretrained(name).eval(), torch.randn(1, 3, 224, 224)
    network = create_model("vit_base", "classification", 3, 1000, (224, 224)).eval()
    report = load_pretrained(network, name)
    assert report.resized == report.new == report.unused == ()
    expected = reference.vit(x).last_hidden_state
    assert_within(network.backbone.norm(network.backbone.hidden_states(x)[-1]), expected, 1e-4)
    assert_within(network(x), reference.classifier(expected[:, 0]), 1e-4)
    with pytest.raises(MedvitError, match="Set model: vit_base, with no model_args"):
        load_pretrained(vit(), name)


@pytest.fixture
def hub_folder(tmp_path):
    transformers = pytest.importorskip("transformers")

    sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    reference = trained(
        transformers.ViTModel(transformers.ViTConfig(image_size=[8, 12], patch_size=4, layer_norm_eps=0.01, **sizes))
    )
    reference.save_pretrained(tmp_path / "hub")
    return reference, tmp_path / "hub"


def test_inflated_vit_and_its_norm_eps_survive_saving(hub_folder, save):
    reference, folder = hub_folder
    network, rebuilt, reused = (vit(channels=1, size=(8, 12, 6), patch_size=(4, 4, 6)) for _ in range(3))
    load_pretrained(network, str(folder))
    rebuilt.load_state_dict(torch.load(save(network), weights_only=True))
    load_pretrained(reused, save(network))
    x = torch.randn(2, 1, 8, 12, 6)
    expected = reference(x.mean(-1).repeat(1, 3, 1, 1)).last_hidden_state[:, 1:]
    for each in (network, rebuilt, reused):
        assert_within(each.forward_features(x)[-1].flatten(2).mT, expected, 1e-4)
    segmenter = vit("segmentation", size=(16, 8, 12))
    assert "no class token" in str(load_pretrained(segmenter, str(folder)))
    table = segmenter.backbone.position.table
    assert torch.equal(table[:, :, :, 0], table[:, :, :, 2])


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({}, {"heads": 2}, "heads 4 and the network has 2"),
        ({}, {"qkv_bias": False}, "qkv_bias: true"),
        ({}, {"position": "both"}, "position learned"),
        ({}, {"embedding": "stem"}, "embedding conv"),
        ({"hidden_act": "relu"}, {}, "hidden_act: relu"),
        ({"model_type": "deit"}, {}, "model_type: deit"),
    ],
)
def test_hugging_face_refusals(hub_folder, config, options, message):
    file = hub_folder[1] / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    with pytest.raises(MedvitError, match=message):
        load_pretrained(vit(**options), str(file.parent))


# The official iFormer


def official_iformer(depths, widths, heads, classes):
    """Random weights under the published keys and shapes."""
    weights, counts = {}, iter(heads)

    def layer(name, *shape, bias=True):
        weights[f"{name}.weight"] = torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5
        if bias:
            weights[f"{name}.bias"] = 0.1 * torch.randn(shape[0])

    def conv_norm(prefix, suffix, inputs, width):
        layer(f"{prefix}.proj{suffix}", width, inputs, 3, 3)
        layer(norm := f"{prefix}.norm{suffix}", width)
        weights[f"{norm}.running_mean"], weights[f"{norm}.running_var"] = torch.randn(width), torch.rand(width) + 1
        weights[f"{norm}.num_batches_tracked"] = torch.tensor(9)

    conv_norm("patch_embed", "1", 3, widths[0] // 2)
    conv_norm("patch_embed", "2", widths[0] // 2, widths[0])
    for stage, (depth, width) in enumerate(zip(depths, widths, strict=True), start=1):
        if stage > 1:
            conv_norm(f"patch_embed{stage}", "", widths[stage - 2], width)
        weights[f"pos_embed{stage}"] = torch.randn(1, 32 >> stage, 32 >> stage, width)
        for block in (f"blocks{stage}.{i}" for i in range(depth)):
            low = 32 * next(counts)
            high = width - low
            layer(f"{block}.attn.high_mixer.conv1", high, high // 2, 1, 1, bias=False)
            layer(f"{block}.attn.high_mixer.proj1", high, 1, 3, 3, bias=False)
            layer(f"{block}.attn.high_mixer.proj2", high, high // 2, 1, 1)
            layer(f"{block}.attn.low_mixer.qkv", 3 * low, low)
            layer(f"{block}.attn.conv_fuse", 2 * high + low, 1, 3, 3, bias=False)
            layer(f"{block}.attn.proj", width, 2 * high + low, 1, 1)
            layer(f"{block}.mlp.fc1", 4 * width, width)
            layer(f"{block}.mlp.fc2", width, 4 * width)
            for i in (1, 2):
                layer(f"{block}.norm{i}", width)
                if stage > 2:
                    weights[f"{block}.layer_scale_{i}"] = torch.rand(width)
    layer("norm", widths[-1])
    layer("head", classes, widths[-1])
    return weights


def official_forward(weights, x, depths):
    """The paper's 2D network, written straight from its description."""

    def pair(name):
        return weights[f"{name}.weight"], weights.get(f"{name}.bias")

    def conv(name, x, stride=1):
        kernel, bias = pair(name)
        return F.conv2d(x, kernel, bias, stride, kernel.shape[-1] // 2, groups=x.shape[1] // kernel.shape[1])

    def conv_norm(prefix, suffix, x):
        name = f"{prefix}.norm{suffix}"
        statistics = weights[f"{name}.running_mean"], weights[f"{name}.running_var"]
        return F.batch_norm(conv(f"{prefix}.proj{suffix}", x, 2), *statistics, *pair(name))

    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], *pair(name), 1e-6)

    def mixer(name, x, pool):
        half = weights[f"{name}.high_mixer.conv1.weight"].shape[1]
        first = F.gelu(conv(f"{name}.high_mixer.proj1", conv(f"{name}.high_mixer.conv1", x[:, :half])))
        second = F.gelu(conv(f"{name}.high_mixer.proj2", F.max_pool2d(x[:, half : 2 * half], 3, 1, 1)))
        low = F.avg_pool2d(x[:, 2 * half :], pool)
        qkv = F.linear(low.flatten(2).mT, *pair(f"{name}.low_mixer.qkv"))
        q, k, v = qkv.unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        attended = ((q @ k.mT / 32**0.5).softmax(-1) @ v).mT.reshape(low.shape)
        y = torch.cat([first, second, F.interpolate(attended, scale_factor=pool)], 1)
        return conv(f"{name}.proj", y + conv(f"{name}.conv_fuse", y))

    for stage, depth in enumerate(depths, start=1):
        if stage == 1:
            x = conv_norm("patch_embed", "2", F.gelu(conv_norm("patch_embed", "1", x)))
        else:
            x = conv_norm(f"patch_embed{stage}", "", x.movedim(-1, 1))
        x = x.movedim(1, -1) + weights[f"pos_embed{stage}"]
        for block in (f"blocks{stage}.{i}" for i in range(depth)):
            mixed = mixer(f"{block}.attn", norm(f"{block}.norm1", x).movedim(-1, 1), 2 if stage < 3 else 1)
            x = x + weights.get(f"{block}.layer_scale_1", 1) * mixed.movedim(1, -1)
            hidden = F.gelu(F.linear(norm(f"{block}.norm2", x), *pair(f"{block}.mlp.fc1")))
            x = x + weights.get(f"{block}.layer_scale_2", 1) * F.linear(hidden, *pair(f"{block}.mlp.fc2"))
    return F.linear(norm("norm", x).mean((1, 2)), *pair("head"))


@pytest.mark.parametrize("options", [{}, {"layer_scale": None}, {"size": (64, 64, 40), "channels": 1}])
def test_official_iformer_in_2d_and_inflated(save, options):
    weights = official_iformer(IFORMER["depths"], IFORMER["widths"], IFORMER["heads"], 3)
    network = iformer(**{"channels": 3, "size": (64, 64)} | options)
    report = load_pretrained(network, save(weights))
    assert report.new == report.unused == ()
    grey = torch.randn(2, 1, 64, 64)
    x = grey[..., None].repeat(1, 1, 1, 1, 40) if "size" in options else grey.repeat(1, 3, 1, 1)
    assert_within(network(x), official_forward(weights, grey.repeat(1, 3, 1, 1), IFORMER["depths"]), 1e-4)


def test_official_iformer_small_fills_the_preset(save):
    heads = [1] * 3 + [3] * 3 + [7] * 4 + [9] * 5 + [11] * 3
    source = save(official_iformer([3, 3, 9, 3], [96, 192, 320, 384], heads, 1000))
    report = load_pretrained(create_model("iformer_small"), source)
    assert not any(key.startswith("backbone.") for key in report.new + report.unused)
    with pytest.raises(MedvitError, match="Set model: iformer_small, with no model_args"):
        load_pretrained(create_model("iformer_tiny"), source)


# Earlier runs


@pytest.mark.parametrize(
    "build",
    [
        iformer,
        lambda *args: vit(*args, **STEM_VIT, pool="mean") if args[0] == "classification" else vit(*args, **STEM_VIT),
    ],
)
@pytest.mark.parametrize("first", ["segmentation", "classification"])
@pytest.mark.parametrize("second", ["segmentation", "classification"])
def test_run_with_another_task_channels_classes_and_size(save, tmp_path, build, first, second):
    reference, x = trained(build(first, 1, 16, (32, 32, 32))), torch.randn(1, 1, 32, 32, 32)
    save(reference, "run/models/model.pt")
    network = build(second, 2, 16, (32, 32, 32))
    report = load_pretrained(network, str(tmp_path / "run"))
    assert_within(network.forward_features(x.repeat(1, 2, 1, 1, 1))[-1], reference.forward_features(x)[-1], 1e-3)
    assert ("head.bias" in report.loaded) == (report.new == ()) == (first == second)
    if first == second:
        assert_within(network(x.repeat(1, 2, 1, 1, 1)), reference(x), 1e-3)
    report = load_pretrained(build(second, 1, 4, (64, 16, 32)), str(tmp_path / "run"))
    assert report.resized
    assert all(key.endswith("position.table") for key in report.resized)
    assert {"head.weight", "head.bias"} <= set(report.new)


def test_perceptron_run_with_another_patch_and_a_bare_backbone(save):
    reference = trained(vit(embedding="perceptron", size=(8, 8, 4), patch_size=(4, 4, 2)))
    network, x = vit(size=(16, 16, 8), patch_size=(8, 8, 4)), torch.randn(1, 2, 8, 8, 4)
    load_pretrained(network.backbone, save(reference.backbone))
    assert_within(
        network.forward_features(F.interpolate(x, scale_factor=2))[-1], reference.forward_features(x)[-1], 1e-4
    )


def test_the_last_norm_follows_a_change_of_pool(save):
    reference, network = trained(iformer(pool="mean_max")), iformer()
    assert load_pretrained(network, save(reference)).new == ("head.weight", "head.bias")
    assert torch.equal(network.norms[0].weight, reference.norms[3].weight)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        *((lambda o=o: vit(**o), vit) for o in ({"depth": 3}, {"depth": 1}, {"width": 24}, {"heads": 2})),
        *((lambda o=o: vit(**o), vit) for o in ({"position": "both"}, {"embedding": "stem"})),
        *((lambda o=o: iformer(**o), iformer) for o in ({"downsample": "max"}, {"norm": "instance"}, {"ramp": "flat"})),
        (vit, iformer),
        (iformer, vit),
    ],
)
def test_another_architecture_is_refused_with_advice_that_works(save, theirs, ours):
    source, network = save(theirs()), ours()
    before = {key: value.clone() for key, value in network.state_dict().items()}
    with pytest.raises(MedvitError, match="pretrained: ") as refusal:
        load_pretrained(network, source)
    torch.testing.assert_close(dict(network.state_dict()), before, rtol=0, atol=0)
    name, args = re.search(r"Set model: (\w+), with model_args: (.*)\.$", str(refusal.value)).groups()
    advised = create_model(name, "segmentation", 2, 3, (32, 32, 32), model_args=yaml.safe_load(args))
    assert not any(key.startswith("backbone.") for key in load_pretrained(advised, source).new)


@pytest.mark.parametrize(
    ("weights", "network", "message"),
    [
        (lambda: {"epoch": 3}, vit, "no tensors"),
        (lambda: {"state_dict": {}, "args": argparse.Namespace()}, vit, "objects other than tensors"),
        (lambda: torch.nn.Linear(2, 2), vit, "are not those of"),
        (lambda: Ensemble(vit(), 2), vit, "Name one fold"),
        (lambda: vit().state_dict() | {"backbone.norm.bias": torch.full((48,), torch.nan)}, vit, "NaN"),
        (lambda: monai_vit().state_dict() | {"blocks.0.attn.gate": torch.ones(48)}, vit, "absent in the network"),
        (lambda: {k: v for k, v in monai_vit().state_dict().items() if k != "norm.bias"}, vit, "absent in the check"),
        (lambda: {k: v for k, v in monai_vit().state_dict().items() if "blocks" not in k}, vit, "incomplete"),
        (lambda: monai_vit((8, 12, 16)), vit, "Set roi_size"),
        (lambda: monai_vit(proj_type="perceptron"), lambda: vit(patch_size=2), "patch_size"),
        (vit, lambda: vit(size=(8, 8)), "3D weights"),
        (iformer, lambda: iformer(size=(32, 32)), "3D weights"),
    ],
)
def test_refusals(save, weights, network, message):
    with pytest.raises(MedvitError, match=message):
        load_pretrained(network(), save(weights()))


# Sources


@pytest.mark.parametrize("wrapper", ["state_dict", "model", "net", "safetensors"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_wrappers_and_prefixes(save, tmp_path, wrapper, prefix):
    reference, network, x = trained(vit()), vit(), torch.randn(1, 2, 8, 8, 8)
    weights = {prefix + key: value.contiguous() for key, value in reference.state_dict().items()}
    if wrapper == "safetensors":
        save_file(weights, source := tmp_path / "weights.safetensors")
    else:
        source = save({wrapper: weights, "epoch": 3}, "weights.pth")
    report = load_pretrained(network, str(source))
    assert torch.equal(network(x), reference(x))
    assert str(report) == f"Loaded {len(list(network.parameters()))} tensors."


@pytest.mark.parametrize("source", ["runs/typo", "runs/a/model.pt", "model.pt", "other/model.pt", "./a/b", "a/b/c", ""])
def test_a_mistyped_path_never_reaches_the_hub(tmp_path, monkeypatch, source):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *args: pytest.fail("asked the hub"))
    with pytest.raises(MedvitError, match="no such file or folder \\(looked for|the folder has no"):
        load_pretrained(vit(), source)


def test_a_file_on_the_hub(save, tmp_path, monkeypatch):
    files = {("owner/name", "folder/file.pth"): save(vit())}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *args: files[args])
    assert load_pretrained(vit(), "owner/name/folder/file.pth").new == ()
    with pytest.raises(MedvitError, match="no such file or folder, and Hugging Face"):
        load_pretrained(vit(), "owner/other")
