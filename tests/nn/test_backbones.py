"""One contract for every family of backbone."""

import copy
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from tiny_backbones import tiny_name

from fgvc_fast import InputError
from fgvc_fast.inference.pretrained import load_pretrained
from fgvc_fast.nn.backbone import Backbone
from fgvc_fast.runtime.initialisation import SkipInit

WITH_CLASS_TOKEN = ["test_vit", "DINOv2", "DINOv3", "EVA-02", "PE", "DeiT3", "distilled DeiT", "BEiT", "CaiT", "PiT"]
KINDS = (
    dict.fromkeys(WITH_CLASS_TOKEN, "attention")
    | dict.fromkeys(["test_resnet", "vgg11", "inception_v3"], "sum")
    | dict.fromkeys(["test_convnext", "test_efficientnet", "SigLIP", "Swin", "SwinV2", "MaxViT"], "norm")
)
FIXED_SIDES = {"BEiT": 80, "CaiT": 80, "PiT": 224, "MaxViT": 128}


@pytest.mark.parametrize(("family", "kind"), KINDS.items())
def test_every_family_gives_maps_and_learns_at_the_sides_it_offers(family, kind, tmp_path):
    with SkipInit():
        backbone = Backbone(tiny_name(family, tmp_path))
    sides = {backbone.fit_side(side) for side in (20, 150)}
    assert backbone.kind == kind
    assert sides == {FIXED_SIDES[family]} if family in FIXED_SIDES else len(sides) == 2
    trainable = {weight: name for name, weight in backbone.named_parameters() if weight.requires_grad}
    grouped = [weight for group in backbone.depth_groups() for weight in group]
    assert len(grouped) == len(trainable) and set(grouped) == set(trainable)
    for side in sides:
        pooled, grid, saliency, _ = backbone(torch.rand(2, 3, side, side))
        assert pooled.shape == (2, backbone.num_features) and grid.shape[:2] == (2, backbone.num_channels)
        assert saliency.shape == (2, *grid.shape[2:]) and grid.shape[2] == grid.shape[3] > 1
        assert not (grid.requires_grad or saliency.requires_grad)
    pooled.square().sum().backward()
    assert [name for weight, name in trainable.items() if weight.grad is None] == []


@pytest.mark.parametrize("family", ["DINOv3", "EVA-02", "distilled DeiT", "BEiT", "SigLIP", "SwinV2", "MaxViT"])
def test_a_folder_gives_timms_own_features_and_its_config_outlives_it(family, tmp_path):
    name = tiny_name(family, tmp_path / "private")
    original, backbone = timm.create_model(name, pretrained=True).eval(), Backbone(name).eval()
    load_pretrained(backbone)
    side = FIXED_SIDES.get(family, original.pretrained_cfg["input_size"][1])
    images = torch.rand(1, 3, side, side)
    mean, std = (torch.tensor(original.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    last, (grid,) = original.forward_intermediates((images - mean) / std, indices=1, norm=True)
    features = backbone(images)
    torch.testing.assert_close(features.pooled, original.forward_head(last, pre_logits=True), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(features.grid, grid, atol=1e-4, rtol=1e-4)

    saved = json.dumps([backbone.public_name, backbone.config])
    shutil.rmtree(tmp_path / "private")
    public_name, config = json.loads(saved)
    with SkipInit():
        rebuilt = Backbone(public_name, config=config).eval()
    rebuilt.load_state_dict(backbone.state_dict())
    torch.testing.assert_close(rebuilt(images), features)
    assert "private" not in saved and rebuilt.public_name == public_name
    assert rebuilt.licence == original.pretrained_cfg["license"]


@pytest.mark.parametrize("family", WITH_CLASS_TOKEN)
def test_saliency_is_the_class_tokens_attention_in_the_last_block(family, tmp_path):
    backbone, seen = Backbone(tiny_name(family, tmp_path)).eval(), []
    for weight in backbone.parameters():  # untrained attention is too even to tell a wrong map from the right one
        if weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.2)
    images = torch.rand(2, 3, *[backbone.fit_side(80)] * 2)
    fused = backbone(images).saliency
    for layer in backbone.modules():
        if hasattr(layer, "attn_drop"):  # unfused, timm passes the weights through this dropout
            layer.fused_attn = False
            layer.attn_drop.register_forward_hook(lambda _module, _inputs, weights: seen.append(weights))
    unfused = backbone(images).saliency
    weights = seen[-2 if family == "PE" and seen[-1].shape[2] == 1 else -1]  # PE pools by attention too
    expected = weights[:, :, 0, -fused[0].numel() :].mean(1).view_as(fused)
    torch.testing.assert_close((fused, unfused), (expected, expected), atol=1e-5, rtol=1e-3)
    assert fused.std() > 0.02 * fused.mean()


@pytest.mark.parametrize("policy", ["frozen", "per_view", "shared"])
def test_batch_norm_policy_says_which_views_a_pass_changes(policy):
    backbone, images = Backbone("test_resnet", policy), torch.rand(4, 3, 64, 64)

    def features():
        return {view: backbone.eval()(images, view).pooled for view in ("raw", "object", "part")}

    before = features()
    backbone.train()(images, "object").pooled.sum().backward()
    changed = [view for view, pooled in features().items() if not torch.equal(pooled, before[view])]
    assert changed == {"frozen": [], "per_view": ["object"], "shared": ["raw", "object", "part"]}[policy]


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_threads_may_share_a_backbone_and_copies_stand_alone(name):
    backbone, views = Backbone(name, "per_view"), ["raw", "object", "part"] * 8
    if name == "test_resnet":
        backbone.tap(None, learns=True)
    backbone(torch.rand(2, 3, 64, 64) + 2, "object")
    backbone.eval()
    batches = torch.rand(len(views), 1, 3, 64, 64)
    expected = list(map(backbone, batches, views))
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(backbone, batches, views)), expected)
    backbone.net(batches[0])  # leaves the tap full, as an interrupted pass does
    for twin in (copy.deepcopy(backbone), pickle.loads(pickle.dumps(backbone))):
        torch.testing.assert_close(twin(batches[1], "object"), expected[1])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet51", r"'resnet51': Unknown model.*timm.list_models"),
        ("test_resnet.nope", "'test_resnet.nope': Invalid pretrained tag"),
        ("local-dir:nowhere", "'local-dir:nowhere' has neither timm's config.json"),
    ],
)
def test_a_wrong_name_is_refused_with_the_reason(name, message):
    with pytest.raises(InputError, match=message):
        Backbone(name)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"num_heads": 7}, "timm cannot build.*divisible"),
        ({"in_chans": 1}, "no feature map of an RGB view.*1 channels"),
        ({"checkpoint_path": "other.pth"}, "timm cannot build.*checkpoint_path"),
    ],
)
def test_a_config_that_cannot_serve_is_refused_with_the_reason(args, message, tmp_path):
    config = {"architecture": "test_vit", "model_args": args, "pretrained_cfg": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        Backbone(f"local-dir:{tmp_path}")


@pytest.mark.parametrize(
    ("name", "layer", "message"),
    [("test_vit", None, "'test_vit' is not a CNN"), ("test_resnet", "layer9", "no feature map 'layer9'.*layer3")],
)
def test_a_layer_that_cannot_be_tapped_is_refused(name, layer, message):
    with pytest.raises(InputError, match=message):
        Backbone(name).tap(layer, learns=False)
