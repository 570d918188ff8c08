"""Pretrained weights load whole or not at all, from a file, a folder or the cache."""

import json
import shutil
import socket
from collections import OrderedDict

import pytest
import timm
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save_file
from tiny_backbones import tiny_name
from torch import nn

from fgvc_fast import InputError
from fgvc_fast.inference.pretrained import cached_weights, load_pretrained
from fgvc_fast.nn.backbone import Backbone


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Gives a repository's folder in an empty Hugging Face cache. Any use of the network fails the test."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for function in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, function, lambda *_, **__: pytest.fail("the network was used"))

    def folder_of(repository):
        root = tmp_path / f"models--{repository.replace('/', '--')}"
        (folder := root / "snapshots" / ("a" * 40)).mkdir(parents=True)
        (root / "refs").mkdir()
        (root / "refs" / "main").write_text(folder.name)
        return folder

    return folder_of


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_local_file_gives_timms_own_features(name, save, tmp_path):
    original, backbone = timm.create_model(name).eval(), Backbone(name).eval()
    save(original.state_dict(), file := tmp_path / ("w.pth" if save is torch.save else "w.safetensors"))
    load_pretrained(backbone, file)
    images = torch.rand(2, *original.pretrained_cfg["input_size"])
    mean, std = (torch.tensor(original.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    expected = original.forward_head(original.forward_features((images - mean) / std), pre_logits=True)
    torch.testing.assert_close(backbone(images).pooled, expected, atol=1e-4, rtol=1e-4)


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
        ("test_vit", lambda: timm.create_model("test_vit", reg_tokens=4, no_embed_class=True).state_dict()),
        ("test_resnet", lambda: dict(list(timm.create_model("test_resnet").state_dict().items())[1:])),
        ("test_resnet", lambda: [1, 2, 3]),
        ("test_resnet", None),
    ],
    ids=["a ViT", "a CNN", "deeper ViT", "shallower ViT", "deeper ResNet", "registers", "one short", "a list", "junk"],
)
def test_the_wrong_weights_are_refused_by_name(name, content, tmp_path):
    file = tmp_path / "other.pth"
    torch.save(content(), file) if content else file.write_text("<html>Not found</html>")
    with pytest.raises(InputError, match=f"other.pth does not hold the weights of '{name}'"):
        load_pretrained(Backbone(name), file)


def test_a_missing_weights_file_is_named(tmp_path):
    with pytest.raises(InputError, match="gone.pth does not exist"):
        load_pretrained(Backbone("test_resnet"), tmp_path / "gone.pth")


@pytest.mark.parametrize("classes", [0, 7])
def test_a_files_classifier_does_not_matter(classes, tmp_path):
    state = timm.create_model("test_vit", num_classes=classes).state_dict()
    save_file(state, tmp_path / "w.safetensors")
    load_pretrained(backbone := Backbone("test_vit"), tmp_path / "w.safetensors")
    assert all(torch.equal(value, state[key]) for key, value in backbone.net.state_dict().items())


@pytest.mark.parametrize("name", ["test_vit.r160_in1k", "hf-hub:owner/birds"])
def test_cached_weights_load_without_the_network(name, snapshot):
    if name.startswith("hf-hub"):
        tiny_name("DINOv3", folder := snapshot("owner/birds"))
    else:
        save_file(timm.create_model(name).state_dict(), (folder := snapshot(f"timm/{name}")) / "model.safetensors")
    load_pretrained(backbone := Backbone(name))
    state = load_file(folder / "model.safetensors")
    assert all(torch.equal(value, state[key]) for key, value in backbone.net.state_dict().items())
    assert backbone.public_name == name and backbone.licence
    shutil.rmtree(folder)
    rebuilt = Backbone(name, config=backbone.config)
    assert rebuilt.num_features == backbone.num_features and cached_weights(rebuilt) is None


def test_a_failed_download_gives_the_hubs_reason(snapshot, monkeypatch):
    def unreachable(*_args, **_options):
        raise LocalEntryNotFoundError("the hub is out of reach")

    monkeypatch.setattr("timm.models._hub.hf_hub_download", unreachable)
    monkeypatch.setattr("fgvc_fast.runtime.timm_models.hf_hub_download", unreachable)
    with pytest.raises(InputError, match="could not be downloaded: the hub is out of reach.*--weights"):
        load_pretrained(Backbone("test_vit"))
    with pytest.raises(InputError, match="'hf-hub:owner/birds' cannot be read: the hub is out of reach"):
        Backbone("hf-hub:owner/birds")


class ClipTower(nn.Module):
    """CLIP's image tower in plain torch, with open_clip's names for its tensors."""

    def __init__(self, activation, width=32):
        super().__init__()
        self.activation, self.conv1 = activation, nn.Conv2d(3, width, 16, 16, bias=False)
        self.class_embedding, self.proj = nn.Parameter(torch.randn(width)), nn.Parameter(torch.randn(width, 8))
        self.positional_embedding = nn.Parameter(torch.randn(17, width))
        self.ln_pre, self.ln_post, self.transformer = nn.LayerNorm(width), nn.LayerNorm(width), nn.Module()
        self.transformer.resblocks = nn.ModuleList(nn.Module() for _ in range(2))
        for block in self.transformer.resblocks:
            block.ln_1, block.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
            block.attn = nn.MultiheadAttention(width, 2, batch_first=True)
            block.mlp = nn.Sequential(OrderedDict(c_fc=nn.Linear(width, 4 * width), c_proj=nn.Linear(4 * width, width)))

    def forward(self, images):
        mean = torch.tensor([0.48145466, 0.4578275, 0.40821073]).view(3, 1, 1)
        std = torch.tensor([0.26862954, 0.26130258, 0.27577711]).view(3, 1, 1)
        tokens = self.conv1((images - mean) / std).flatten(2).mT
        tokens = torch.cat([self.class_embedding.expand(len(images), 1, -1), tokens], 1)
        tokens = self.ln_pre(tokens + self.positional_embedding)
        for block in self.transformer.resblocks:
            tokens = tokens + block.attn(*[block.ln_1(tokens)] * 3)[0]
            tokens = tokens + block.mlp.c_proj(self.activation(block.mlp.c_fc(block.ln_2(tokens))))
        return self.ln_post(tokens[:, 0])


@pytest.mark.parametrize("quick_gelu", [True, False])
@pytest.mark.parametrize("source", ["file", "folder", "hub"])
def test_an_open_clip_tower_gives_its_own_features(quick_gelu, source, snapshot):
    tower = ClipTower((lambda x: x * (1.702 * x).sigmoid()) if quick_gelu else nn.functional.gelu)
    state = tower.state_dict(prefix="visual.") | {"logit_scale": torch.ones(()), "ln_final.weight": torch.ones(8)}
    folder = snapshot("owner/clip")
    torch.save(state, file := folder / "open_clip_pytorch_model.bin")
    vision = {"image_size": 64, "layers": 2, "width": 32, "head_width": 16, "patch_size": 16}
    config = {"model_cfg": {"embed_dim": 8, "vision_cfg": vision, "quick_gelu": quick_gelu}}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text("{}")
    backbone = Backbone("hf-hub:owner/clip" if source == "hub" else f"local-dir:{folder}").eval()
    load_pretrained(backbone, file.rename(folder.parent / "tower.pt") if source == "file" else None)
    images = torch.rand(2, 3, 64, 64)
    torch.testing.assert_close(backbone(images).pooled, tower(images), atol=1e-4, rtol=1e-4)
