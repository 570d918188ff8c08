"""A generated fine-grained data set: one kind of bird in clutter, whose class shows only in the badge on its wing."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFilter

BADGES = {"gold": (250, 205, 30), "ruby": (220, 30, 45), "sky": (60, 170, 250), "snow": (250, 250, 250)}
_CANVAS = 400


def _shade(rng: np.random.Generator, colour: tuple[int, ...], spread: int) -> tuple[int, ...]:
    return tuple(np.clip(colour + rng.integers(-spread, spread + 1, 3), 0, 255).tolist())


def draw_background(rng: np.random.Generator, side: int) -> Image.Image:
    """Leaves and twigs out of focus, with berries in the badges' own colours."""
    image = Image.new("RGB", (side, side), _shade(rng, (135, 160, 125), 25))
    draw = ImageDraw.Draw(image)
    for _ in range(90):
        corner, extent = rng.uniform(-0.1, 1, 2) * side, rng.uniform(0.04, 0.22, 2) * side
        draw.ellipse([*corner, *(corner + extent)], _shade(rng, (120, 150, 105), 30))
    for _ in range(8):
        draw.line((rng.uniform(0, 1, 4) * side).tolist(), _shade(rng, (115, 100, 80), 20), max(1, side // 110))
    for colour in rng.choice(list(BADGES.values()), 5):
        corner = rng.uniform(0, 1, 2) * side
        draw.ellipse([*corner, *(corner + 0.035 * side)], _shade(rng, tuple(colour), 15))
    return image.filter(ImageFilter.GaussianBlur(side / 130))


def _draw_bird(rng: np.random.Generator, badge: tuple[int, int, int]) -> Image.Image:
    bird = Image.new("RGBA", (_CANVAS, _CANVAS))
    draw, plumage, ink = ImageDraw.Draw(bird), _shade(rng, (125, 85, 65), 35), (25, 20, 20)
    dark = tuple(channel * 2 // 3 for channel in plumage)
    for hip in (175, 220):
        draw.line([hip, 280, hip, 350, hip + 26, 354], ink, 8)
    draw.polygon([(110, 190), (10, 150), (24, 225), (120, 255)], dark, ink, 4)
    draw.ellipse([80, 130, 310, 300], plumage, ink, 4)
    draw.polygon([(335, 98), (392, 122), (335, 142)], (225, 140, 50), ink, 4)
    draw.ellipse([232, 62, 348, 178], plumage, ink, 4)
    draw.ellipse([294, 96, 324, 126], "white")
    draw.ellipse([303, 103, 321, 121], ink)
    draw.ellipse([105, 168, 255, 262], dark, ink, 4)
    x, y = rng.integers(-12, 13, 2) + (182, 215)
    draw.ellipse([x - 24, y - 24, x + 24, y + 24], _shade(rng, badge, 15), ink, 3)
    bird = bird.rotate(rng.uniform(-25, 25), Image.Resampling.BICUBIC, expand=True)
    bird = bird.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else bird
    return bird.crop(bird.getbbox())


def make_demo_data(folder: str | Path, *, train: int = 40, test: int = 20, side: int = 224, seed: int = 0) -> Path:
    """Write `train` and `test` photos of each of four classes under `folder`, and return their label table.

    The table, `labels.csv`, gives each photo's label, split and box. `folder/photos` is the same set as class folders.
    """
    folder, rows = Path(folder), []
    for number, (label, badge) in enumerate(BADGES.items()):
        for split, count in (("train", train), ("test", test)):
            for index in range(count):
                rng = np.random.default_rng([seed, number, split == "test", index])
                photo, bird = draw_background(rng, side), _draw_bird(rng, badge)
                bird.thumbnail((round(side * rng.uniform(0.35, 0.6)),) * 2)
                x, y = (int(rng.integers(0, side - length + 1)) for length in bird.size)
                photo.paste(bird, (x, y), bird)
                path = Path("photos", split, label, f"{label}_{split}_{index:03}.jpg")
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                photo.save(folder / path, quality=92)
                rows.append((path.as_posix(), label, split, x, y, x + bird.width, y + bird.height))
    pd.DataFrame(rows, columns=["path", "label", "split", "x0", "y0", "x1", "y1"]).to_csv(
        folder / "labels.csv", index=False
    )
    return folder / "labels.csv"
