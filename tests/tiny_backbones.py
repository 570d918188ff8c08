"""timm's families, shrunk until a test can afford them."""

import json

import timm
from safetensors.torch import save_file

_VIT = {"embed_dim": 32, "depth": 2, "num_heads": 2}
_SWIN = {"embed_dim": 8, "depths": [2, 1, 1, 1], "num_heads": [1, 1, 2, 2]}
SHRUNK = {
    "DINOv2": ("vit_small_patch14_reg4_dinov2", _VIT | {"init_values": 1.0, "img_size": 70}),
    "DINOv3": ("vit_small_patch16_dinov3", _VIT | {"init_values": 1.0}),
    "EVA-02": ("eva02_tiny_patch14_224", _VIT),
    "PE": ("vit_pe_core_tiny_patch16_384", _VIT | {"attn_pool_num_heads": 2}),
    "DeiT3": ("deit3_small_patch16_224", _VIT | {"init_values": 1.0}),
    "distilled DeiT": ("deit_tiny_distilled_patch16_224", _VIT),
    "BEiT": ("beit_base_patch16_224", _VIT | {"img_size": 80}),
    "CaiT": ("cait_xxs24_224", _VIT | {"img_size": 80, "init_values": 1.0}),
    "PiT": ("pit_ti_224", {"base_dims": [8, 8, 8], "depth": [1, 1, 1]}),
    "SigLIP": ("vit_base_patch16_siglip_224", _VIT),
    "Swin": ("swin_tiny_patch4_window7_224", _SWIN),
    "SwinV2": ("swinv2_tiny_window8_256", _SWIN),
    "MaxViT": ("maxvit_pico_rw_256", {"img_size": 128, "depths": [1, 1, 1, 1], "embed_dim": [32, 32, 32, 64]}),
}


def tiny_name(family, folder):
    """The `local-dir:` name of one of `SHRUNK`, saved with random weights as timm publishes them; others as given."""
    if family not in SHRUNK:
        return family
    architecture, args = SHRUNK[family]
    net = timm.create_model(architecture, **args)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"architecture": architecture, "model_args": args, "pretrained_cfg": net.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(net.state_dict(), folder / "model.safetensors")
    return f"local-dir:{folder}"
