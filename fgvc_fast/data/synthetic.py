"""A generated fine-grained data set: one kind of bird in clutter, whose class shows only in the badge on its wing."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFilter

from fgvc_fast.errors import InputError
from fgvc_fast.files import claim, expanded, replacing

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


def _draw_bird(rng: np.random.Generator, badge: tuple[int, int, int], radius: int) -> Image.Image:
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
    draw.ellipse([x - radius, y - radius, x + radius, y + radius], _shade(rng, badge, 15), ink, 3)
    bird = bird.rotate(rng.uniform(-25, 25), Image.Resampling.BICUBIC, expand=True)
    bird = bird.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else bird
    return bird.crop(bird.getbbox())


def _draw_balloon(rng: np.random.Generator) -> Image.Image:
    """A hot-air balloon, striped in the badges' colours."""
    balloon, ink = Image.new("RGBA", (_CANVAS, _CANVAS)), (25, 20, 20)
    draw = ImageDraw.Draw(balloon)
    for top, bottom in ((110, 175), (290, 225)):
        draw.line([top, 260, bottom, 350], ink, 4)
    draw.rectangle([170, 345, 230, 395], (150, 105, 55), ink, 4)
    for reach, colour in zip((150, 115, 75, 28), rng.choice(list(BADGES.values()), 4), strict=True):
        draw.ellipse([200 - reach, 4, 200 + reach, 300], _shade(rng, tuple(colour), 15), ink, 4)
    return balloon.crop(balloon.getbbox())


def _draw_photo(
    rng: np.random.Generator, side: int, badge: tuple[int, int, int], small: bool, large_badge: bool
) -> tuple[bytes, list]:
    """A JPEG, and the bird's box in it."""

    def place(thing: Image.Image, least: float, most: float) -> list[int]:
        thing.thumbnail((round(side * rng.uniform(least, most)),) * 2)
        x, y = (int(rng.integers(0, side - length + 1)) for length in thing.size)
        return [x, y, x + thing.width, y + thing.height]

    photo, bird = draw_background(rng, side), _draw_bird(rng, badge, 60 if small else 44 if large_badge else 24)
    box = place(bird, 0.2, 0.26) if small else place(bird, 0.35, 0.6)
    if small:  # in the other half of the photo
        y = place(balloon := _draw_balloon(rng), 0.5, 0.6)[1]
        x = int(rng.uniform(0, side / 2 - balloon.width)) + (0 if box[0] + box[2] > side else side // 2)
        photo.paste(balloon, (x, y), balloon)
    photo.paste(bird, (box[0], box[1]), bird)
    photo.save(jpeg := io.BytesIO(), "JPEG", quality=92)
    return jpeg.getvalue(), box


def make_demo_data(
    folder: str | Path,
    *,
    train: int = 40,
    test: int = 20,
    side: int = 224,
    seed: int = 0,
    small_objects: bool = False,
    large_badges: bool = False,
    overwrite: bool = False,
) -> Path:
    """Draw photos of four kinds of bird that differ only in a badge on the wing, and return their label table.

    The table, `labels.csv`, gives each photo's label, split and box. `folder/photos` is the same set as class folders.

    Args:
        folder: where they go
        train: training photos of each class
        test: test photos of each class
        side: of each photo, in pixels
        seed: another seed draws other photos
        small_objects: draw the bird small, beside a balloon that is larger and louder
        large_badges: draw the badge large, so that few photos and small views can learn it; a small bird's always is
        overwrite: replace other files that have these names

    Example:
        fine_tune(make_demo_data("birds"))
    """
    folder, rows, photos = expanded(folder), [], {}
    for number, (label, badge) in enumerate(BADGES.items()):
        for split, count in (("train", train), ("test", test)):
            for index in range(count):
                rng = np.random.default_rng([seed, number, split == "test", index])
                path = f"photos/{split}/{label}/{label}_{split}_{index:03}.jpg"
                photos[folder / path], box = _draw_photo(rng, side, badge, small_objects, large_badges)
                rows.append((path, label, split, *box))
    text = pd.DataFrame(rows, columns=["path", "label", "split", "x0", "y0", "x1", "y1"]).to_csv(index=False).encode()
    with claim(
        folder / "labels.csv", overwrite=overwrite, own=lambda file: file.read_bytes() == text, maker="demo"
    ) as table:
        changes = {file: new for file, new in (photos | {table: text}).items() if not _holds(file, new)}
        for file in () if overwrite else (file for file in changes if file != table and file.exists()):
            raise InputError(
                f"{file} exists, and is not the photo that this call draws. "
                "Choose another folder, or replace it with --overwrite (overwrite=True)."
            )
        for file, content in changes.items():
            with replacing(file) as partial:
                partial.write_bytes(content)
    return table


def _holds(file: Path, content: bytes) -> bool:
    return file.is_file() and file.read_bytes() == content
