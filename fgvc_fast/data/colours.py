"""Pixels of any depth, mode and colour profile become 8-bit sRGB on white."""

import io
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from fgvc_fast.errors import InputError

_STRIP_PIXELS = 2_000_000


def from_array(array: np.ndarray) -> Image.Image:
    """An array of height x width, with up to four channels, as an 8-bit image."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim not in (2, 3) or array.shape[2:] > (4,) or array.dtype.kind not in "buif" or not array.size:
        raise InputError(f"an array must be height x width (x up to 4 channels), not {array.dtype} {array.shape}")
    return Image.fromarray(_to_8_bits(array))


def to_rgb(image: Image.Image, box: tuple[int, int, int, int], steps: tuple[int, int]) -> Image.Image:
    """The pixels of `box` in RGB, reduced by a whole factor on each axis. An RGB profile is left to `to_srgb`.

    A reduction goes strip by strip, because converting makes several copies of what it is given.
    """
    left, top, right, bottom = box
    if steps == (1, 1) and box == (0, 0, *image.size):
        return _converted(image, image, None)
    brightest = _brightest(image) if image.mode in ("F", "I") else None
    rows = steps[1] * max(1, _STRIP_PIXELS // (right - left) // steps[1])
    reduced = Image.new("RGB", (-((left - right) // steps[0]), -((top - bottom) // steps[1])))
    for y in range(top, bottom, rows):
        strip = _converted(image.crop((left, y, right, min(bottom, y + rows))), image, brightest)
        reduced.paste(strip.reduce(steps), (0, (y - top) // steps[1]))
    return reduced


def to_srgb(pixels: np.ndarray, profile: bytes | None) -> np.ndarray:
    """RGB pixels as a viewer shows them under the ICC `profile` of their file."""
    transform = _transform(profile) if profile and isinstance(profile, bytes) else None
    return pixels if transform is None else np.array(transform.apply(Image.fromarray(pixels)))


@lru_cache(maxsize=16)
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is damaged, is not for RGB, or is sRGB under any name."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "RGB", "RGB")
    except ImageCms.PyCMSError:
        return None
    lattice = (np.indices((6, 6, 6)).reshape(3, 1, -1).T * 51).astype(np.uint8)
    shown = np.asarray(transform.apply(Image.fromarray(lattice)), float)
    return transform if np.abs(shown - lattice).mean() > 0.5 else None


def _brightest(image: Image.Image) -> float:
    rows = max(1, _STRIP_PIXELS // image.width)
    strips = (np.asarray(image.crop((0, y, image.width, y + rows))) for y in range(0, image.height, rows))
    return max(float(strip.max(where=np.isfinite(strip), initial=0)) for strip in strips)


def _to_8_bits(array: np.ndarray, brightest: float | None = None) -> np.ndarray:
    """16-bit values span their whole range; for other types, white is the first of 1, 255 and 65535 that fits."""
    if array.dtype == np.uint8:
        return array
    values = np.nan_to_num(array.astype(np.float32), copy=False, posinf=0, neginf=0)
    brightest = 65535 if array.dtype.str[1:] == "u2" else brightest or float(values.max())
    values *= 255 / next(white for white in (1, 255, 65535, brightest) if brightest <= white)
    return values.round(out=values).clip(0, 255, out=values).astype(np.uint8)


def _converted(part: Image.Image, whole: Image.Image, brightest: float | None) -> Image.Image:
    if part.mode == "F" or part.mode.startswith("I"):
        values = np.asarray(part)
        grey = _to_8_bits(values.astype(np.uint16) if whole.format == "PPM" and part.mode == "I" else values, brightest)
        if "transparency" in part.info:
            grey[values == part.info["transparency"]] = 255
        part = Image.fromarray(grey)
    elif part.mode == "CMYK" and part.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError):  # viewers ignore a damaged profile
            profile = io.BytesIO(part.info["icc_profile"])
            part = ImageCms.profileToProfile(part, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or part  # type: ignore[arg-type]
    if part.has_transparency_data:
        rgba = part.convert("RGBA")
        part = Image.new("RGB", part.size, "white")
        part.paste(rgba, mask=rgba)
    return part if part.mode == "RGB" else part.convert("RGB")
