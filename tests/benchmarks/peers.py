"""What a user would pick instead: stock fastai as its tutorials set it up, and a linear probe on DINOv2."""

import timm
import torch
from fastai.metrics import accuracy
from fastai.vision.augment import Resize, aug_transforms
from fastai.vision.data import ImageDataLoaders
from fastai.vision.learner import vision_learner
from PIL import Image
from sklearn.linear_model import LogisticRegression
from torchvision import transforms

from fgvc_fast.data.sources import read_source
from fgvc_fast.options import DataOptions


def stock_loaders(data, size, workers, augment=True):
    """Loaders that train on the train split and validate on the test split."""
    table = read_source(data, DataOptions()).table
    table = table[["path", "label"]].assign(is_valid=table.split == "test")
    return ImageDataLoaders.from_df(
        table,
        "/",
        valid_col="is_valid",
        item_tfms=Resize(size, "squish"),
        batch_tfms=aug_transforms() if augment else None,
        bs=32,
        num_workers=workers,
    )


def stock_learner(data, backbone, size, workers):
    learn = vision_learner(stock_loaders(data, size, workers), backbone, metrics=accuracy)
    learn.remove_cb(learn.progress).logger = lambda _: None
    return learn


class Probe:
    """Logistic regression on DINOv2-S's class tokens of unit length, from one pass on the photo squashed to 224."""

    def __init__(self, half=False):
        name = "vit_small_patch14_reg4_dinov2.lvd142m"
        self.net, self.half = timm.create_model(name, pretrained=True, num_classes=0, img_size=224).eval(), half
        normalise = transforms.Normalize(self.net.pretrained_cfg["mean"], self.net.pretrained_cfg["std"])
        self.read = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor(), normalise])

    @torch.no_grad()
    def features(self, paths):
        paths, found = list(paths), []
        for start in range(0, len(paths), 8):
            batch = torch.stack([self.read(Image.open(path).convert("RGB")) for path in paths[start : start + 8]])
            with torch.autocast("cpu", torch.bfloat16, enabled=self.half):
                found.append(self.net(batch).float())
        return torch.nn.functional.normalize(torch.cat(found)).numpy()

    def fit(self, paths, labels):
        self.classifier = LogisticRegression(C=100, max_iter=1000).fit(self.features(paths), list(labels))

    def predict(self, paths):
        return self.classifier.predict(self.features(paths))
