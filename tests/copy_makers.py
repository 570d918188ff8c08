"""The ways in which copies of a photo come about, and generated photos that look alike without being copies."""

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance


def cropped(photo, rng, most):
    """Up to the share `most` cut from each side."""
    left, top, right, bottom = rng.uniform(0, most, 4) * (photo.size * 2)
    return photo.crop((left, top, photo.width - right, photo.height - bottom))


def recoloured(photo, rng):
    for enhance in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        photo = enhance(photo).enhance(rng.uniform(0.75, 1.25))
    return Image.fromarray((np.asarray(photo) * rng.uniform(0.85, 1, 3)).astype(np.uint8))


def next_frame(photo, rng):
    """As from a hand-held camera: turned by up to 2 degrees, shifted and zoomed, with other exposure and noise."""
    photo = cropped(photo.rotate(rng.uniform(-2, 2), Image.Resampling.BILINEAR), rng, 0.06).resize(photo.size)
    pixels = np.asarray(photo) * rng.uniform(0.9, 1.1) + 4 * rng.standard_normal((photo.height, photo.width, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


COPIES = {
    "re-saved": lambda photo, rng: photo,
    "half size": lambda photo, rng: photo.resize((photo.width // 2, photo.height // 2)),
    "grey": lambda photo, rng: photo.convert("L"),
    "recoloured": recoloured,
    "cropped 5%": lambda photo, rng: cropped(photo, rng, 0.05),
    "cropped 10%": lambda photo, rng: cropped(photo, rng, 0.1),
    "burst": next_frame,
    "mirrored": lambda photo, rng: photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "turned": lambda photo, rng: photo.transpose(Image.Transpose(rng.integers(1, 7))),
}


def specimen(rng, kind, background):
    """A spotted leaf in the middle of a plain background. Those of one `kind` have nearly one outline."""
    photo = Image.new("RGB", (256, 256), background)
    draw = ImageDraw.Draw(photo)
    x, y = 128 + rng.uniform(-6, 6, 2)
    width, height = np.array([50 + 8 * kind, 95]) * rng.uniform(0.9, 1.1, 2)
    draw.ellipse(
        [x - width, y - height, x + width, y + height], tuple(rng.integers(-20, 20, 3) + np.array([90, 140, 70]))
    )
    for u, v, radius in rng.uniform([-0.6, -0.6, 3], [0.6, 0.6, 9], (8, 3)):
        draw.circle((x + u * width, y + v * height), radius, (90, 60, 30))
    return photo.rotate(rng.uniform(-8, 8), Image.Resampling.BILINEAR, fillcolor=background)
