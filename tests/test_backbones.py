"""One contract for every family of backbone, and weights that load whole or not at all."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from fgvc_fast import InputError, Recipe
from fgvc_fast.inference.pretrained import load_pretrained
from fgvc_fast.nn.backbone import Backbone
from fgvc_fast.nn.build import build_network

FAMILIES = {
    "test_resnet": "sum",
    "resnext50_32x4d": "sum",
    "test_convnext": "norm",
    "test_efficientnet": "norm",
    "vgg11": "sum",
    "test_vit": "attention",
    "swin_tiny_patch4_window7_224": "norm",
}


@pytest.mark.parametrize(("name", "kind"), FAMILIES.items())
def test_every_family_trains_at_two_view_sizes(name, kind):
    network = build_network(Recipe(backbone=name, size=96, parts=1), 2).train()
    backbone, source, labels = network.backbone, torch.rand(2, 3, 128, 128), torch.tensor([0, 1])
    assert backbone.kind == kind and network.part_side < network.object_side
    trainable = {weight: name for name, weight in backbone.named_parameters() if weight.requires_grad}
    assert {weight for group in backbone.depth_groups() for weight in group} == set(trainable)
    parts = []

    def loss_of_all_branches():
        torch.manual_seed(0)
        views = network.infer(source, crops=True)
        parts.append(network.propose_parts(views))
        network.see_parts(views, parts[0])  # an untrained Swin's map is flat, so rounding would pick other parts
        cells = network.raw_side // backbone.stride
        assert views.raw.grid.shape == (2, backbone.num_channels, cells, cells)
        assert views.raw.saliency.shape == (2, cells, cells)
        return sum(torch.nn.functional.cross_entropy(logits.view(2, 2), labels) for logits in views.logits.values())

    before = loss_of_all_branches()
    before.backward()
    assert [name for weight, name in trainable.items() if weight.grad is None] == []
    torch.nn.utils.clip_grad_norm_(backbone.parameters(), 1)
    torch.optim.SGD(backbone.parameters(), 1e-3).step()
    with torch.no_grad():
        assert loss_of_all_branches() < before


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_local_file_gives_timms_own_features(name, save, tmp_path):
    original, backbone = timm.create_model(name).eval(), Backbone(name).eval()
    save(original.state_dict(), file := tmp_path / ("w.pth" if save is torch.save else "w.safetensors"))
    load_pretrained(backbone, file)
    images = torch.rand(2, *original.pretrained_cfg["input_size"])
    mean, deviation = (torch.tensor(original.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = original.forward_head(original.forward_features((images - mean) / deviation), pre_logits=True)
    torch.testing.assert_close(backbone(images).pooled, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["test_vit", "vit_small_patch14_reg4_dinov2"])
def test_a_vits_saliency_is_its_class_tokens_attention(name):
    backbone, seen = Backbone(name).eval(), []
    attention = backbone.net.blocks[-1].attn
    for weight in (attention.qkv.weight, backbone.net.cls_token):
        torch.nn.init.normal_(weight, std=0.1)
    attention.fused_attn = False
    attention.attn_drop.register_forward_hook(lambda _module, _inputs, weights: seen.append(weights))
    saliency = backbone(torch.rand(2, 3, 5 * backbone.stride, 5 * backbone.stride)).saliency
    torch.testing.assert_close(saliency, seen[0][:, :, 0, -25:].mean(1).view(2, 5, 5))
    assert saliency.std() > 1e-3


@pytest.mark.parametrize("policy", ["frozen", "per_view", "shared"])
def test_batch_norm_policy_says_which_views_a_pass_changes(policy):
    backbone, images = Backbone("test_resnet", policy), torch.rand(4, 3, 64, 64)

    def features():
        return {view: backbone.eval()(images, view).pooled for view in ("raw", "object", "part")}

    before = features()
    backbone.train()(images, "object").pooled.sum().backward()
    changed = [view for view, pooled in features().items() if not torch.equal(pooled, before[view])]
    assert changed == {"frozen": [], "per_view": ["object"], "shared": ["raw", "object", "part"]}[policy]


def test_every_view_starts_from_the_pretrained_statistics(tmp_path):
    original, images = timm.create_model("test_resnet"), torch.rand(4, 3, 64, 64)
    original(images + 3)
    torch.save(original.state_dict(), tmp_path / "w.pth")
    backbone = Backbone("test_resnet", "per_view").eval()
    load_pretrained(backbone, tmp_path / "w.pth")
    assert torch.equal(backbone(images, "part").pooled, backbone(images, "raw").pooled)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test_resnet", lambda: timm.create_model("test_vit").state_dict()),
        ("test_vit", lambda: timm.create_model("test_resnet").state_dict()),
        ("test_vit", lambda: timm.create_model("test_vit", depth=7).state_dict()),
        ("test_vit", lambda: timm.create_model("test_vit", depth=5).state_dict()),
        ("resnet10t", lambda: timm.create_model("resnet10t", layers=(1, 2, 1, 1)).state_dict()),
        ("test_resnet", lambda: [1, 2, 3]),
        ("test_resnet", None),
    ],
    ids=["a ViT", "a CNN", "deeper ViT", "shallower ViT", "deeper ResNet", "a list", "junk"],
)
def test_the_wrong_weights_are_refused_by_name(name, content, tmp_path):
    file = tmp_path / "other.pth"
    torch.save(content(), file) if content else file.write_text("<html>Not found</html>")
    with pytest.raises(InputError, match=f"other.pth does not hold the weights of '{name}'"):
        load_pretrained(Backbone(name), file)


def test_a_missing_weights_file_is_named(tmp_path):
    with pytest.raises(InputError, match="gone.pth does not exist"):
        load_pretrained(Backbone("test_resnet"), tmp_path / "gone.pth")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"backbone": "resnet51"}, "timm has no backbone 'resnet51'"),
        ({"backbone": "test_resnet.nope"}, "cannot build the backbone 'test_resnet.nope'"),
        ({"backbone": "mixer_s32_224"}, "'mixer_s32_224' is not supported"),
        ({"backbone": "test_vit", "localiser": "aolm"}, "'test_vit' is not a CNN"),
        ({"backbone": "test_resnet", "network": "dmcfn", "layer": "layer9"}, "no feature map 'layer9'.*layer3"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        build_network(Recipe(**changes), 2)


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "swin_tiny_patch4_window7_224"])
def test_a_pass_without_gradients_gives_the_plain_features(name):
    backbone, images = Backbone(name).eval(), torch.rand(2, 3, 96, 96)
    with torch.no_grad():
        quick = backbone(images)
    torch.testing.assert_close(quick, backbone(images), atol=1e-4, rtol=1e-4)
