"""The one photo reader, shared by training and prediction. A photo comes out as a viewer would show it."""

import io
import os
import stat
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageCms, ImageFile, UnidentifiedImageError

from fgvc_fast.data.limits import MAX_PHOTO_BYTES, MAX_PIXELS
from fgvc_fast.errors import InputError

with suppress(ImportError):  # the `heic` extra
    import pillow_heif

    pillow_heif.register_heif_opener()

PHOTO_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .tif .tiff .bmp .gif .ppm .pgm .pbm .pnm .jp2 .avif .heic .heif".split()  # noqa: SIM905
)
# Formats go by content, not by suffix. The list leaves out those that Pillow hands to another program (EPS).
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "JPEG2000", "AVIF") + (
    ("HEIF",) if "HEIF" in Image.OPEN else ()
)
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_HUGE_PIXELS = 50_000_000  # decoded one at a time, so that memory does not grow with the number of threads
_huge = threading.Lock()

Item = str | Path | bytes | Image.Image | np.ndarray


@dataclass(frozen=True)
class View:
    """A whole upright photo squashed to a square, with the size it had (after any trim)."""

    pixels: np.ndarray  # side x side x 3, uint8, RGB
    width: int
    height: int


@dataclass(frozen=True)
class Frame:
    """The upright size of a photo, and the EXIF orientation (1 to 8) of its stored pixels."""

    width: int
    height: int
    orientation: int


class _PillowSettings:
    """Sets Pillow's two process-wide switches while any thread reads a photo, then puts the user's values back.

    Pillow's own pixel limit is below a 200-megapixel phone photo, and a truncated file must always be an error.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._readers:
                self._saved = Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
                Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = None, False
            self._readers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._readers -= 1
            if not self._readers:
                Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = self._saved


_pillow_settings = _PillowSettings()


def read_view(item: Item, side: int, trim: int = 0) -> View:
    """Read a photo as a `side` x `side` view, less `trim` pixels at its bottom. Raises InputError with the reason."""
    return decode(item, side, trim)[0]


def decode(item: Item, side: int, trim: int = 0) -> tuple[View, Frame]:
    """The view of a photo and its frame, from one decoding."""
    with _decoded(item, side) as (image, frame):
        height = frame.height - trim
        if height < 1:
            raise InputError(f"only {frame.height} pixels high, with {trim} to cut off")
        pixels = np.asarray(image)[: max(1, round(image.height * height / frame.height))]
        # Two steps, because OpenCV's area filter stops antialiasing as soon as either axis grows.
        shrunk = min(side, pixels.shape[1]), min(side, pixels.shape[0])
        pixels = cv2.resize(pixels, shrunk, interpolation=cv2.INTER_AREA)
        if shrunk != (side, side):
            pixels = cv2.resize(pixels, (side, side), interpolation=cv2.INTER_CUBIC)
        return View(pixels, frame.width, height), frame


def upright(item: Item, longest: int) -> Image.Image:
    """The photo in RGB with its own aspect, reduced until no side exceeds `longest`."""
    with _decoded(item, longest) as (image, _):
        picture = image.copy()
    picture.thumbnail((longest, longest))
    picture.info.clear()
    return picture


def read_frame(path: str | Path) -> Frame:
    """The frame of a photo, from its header."""
    with _opened(path) as image:
        return _frame(image)


def stat_photo(path: str | Path) -> os.stat_result:
    """The status of a file that could hold a photo."""
    with _reasons():
        status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise InputError("not a file")
    if not status.st_size:
        raise InputError("empty file")
    if status.st_size > MAX_PHOTO_BYTES:
        raise InputError(f"too large: {status.st_size / 1e9:.1f} GB, and the limit is {MAX_PHOTO_BYTES / 1e9:g} GB")
    return status


def read_bytes(path: str | Path) -> bytes:
    """The content of a photo's file."""
    stat_photo(path)
    with _reasons():
        return Path(path).read_bytes()


@contextmanager
def _reasons() -> Iterator[None]:
    """Turn what the file system and the decoders raise into a short reason."""
    try:
        yield
    except InputError:
        raise
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError("missing file") from error
    except UnidentifiedImageError as error:
        mend = "" if "HEIF" in _FORMATS else " (HEIC photos need the heic extra: `pip install '.[heic]'` in the clone)"
        raise InputError(f"not an image{mend}") from error
    except MemoryError as error:
        raise InputError("too large for the memory that is free") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot be read: {error.strerror.lower()}") from error
        raise InputError(f"truncated or damaged: {str(error).strip()}") from error


@contextmanager
def _opened(item: Item) -> Iterator[Image.Image]:
    """The item as a Pillow image within the pixel limit. A file is not decoded yet."""
    if isinstance(item, np.ndarray):
        item = _from_array(item)
    elif isinstance(item, str | Path):
        stat_photo(item)
    elif not isinstance(item, bytes | Image.Image):
        raise InputError(f"not a path, bytes, PIL image or array, but {type(item).__name__}")
    elif isinstance(item, bytes) and not item:
        raise InputError("empty file")
    file = io.BytesIO(item) if isinstance(item, bytes) else item
    with (
        _pillow_settings,
        _reasons(),
        nullcontext(file) if isinstance(file, Image.Image) else Image.open(file, formats=_FORMATS) as image,
    ):
        if image.width * image.height > MAX_PIXELS:
            raise InputError(
                f"too large: {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS // 10**6} megapixels"
            )
        if not image.width * image.height:
            raise InputError("empty image")
        yield image


@contextmanager
def _decoded(item: Item, side: int) -> Iterator[tuple[Image.Image, Frame]]:
    """The upright RGB image and its full-size frame. A JPEG is decoded at the smallest scale that keeps `side`."""
    with _opened(item) as image:
        size = image.size
        if image is not item:  # the caller's own image must keep its size
            image.draft(None, (side, side))
        with _huge if image.width * image.height > _HUGE_PIXELS else nullcontext():
            frame = _frame(image, size)
            image.load()
            turn = None if image.format == "TIFF" else _TURNS.get(frame.orientation)
            rgb = _to_rgb(image)
            yield (rgb if turn is None else rgb.transpose(turn)), frame


def _frame(image: Image.Image, size: tuple[int, int] | None = None) -> Frame:
    """Pillow turns a TIFF by itself and reports its upright size; every other format comes as stored."""
    width, height = size or image.size
    if image.format == "PNG":
        image.load()  # its EXIF may follow the pixels, and damage there must not pass for damaged EXIF
    orientation = 1
    with suppress(SyntaxError, ValueError, TypeError, struct.error):  # viewers ignore damaged EXIF
        orientation = int(image.getexif().get(0x0112, 1))
    if orientation not in _TURNS:
        orientation = 1
    if orientation >= 5 and image.format != "TIFF":
        width, height = height, width
    return Frame(width, height, orientation)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim not in (2, 3) or array.shape[2:] > (4,) or array.dtype.kind not in "buif" or not array.size:
        raise InputError(f"an array must be height x width (x up to 4 channels), not {array.dtype} {array.shape}")
    return Image.fromarray(_to_8_bits(array))


def _to_8_bits(array: np.ndarray) -> np.ndarray:
    """16-bit values span their whole range; for other types, white is the first of 1, 255 and 65535 that fits."""
    if array.dtype == np.uint8:
        return array
    values = np.nan_to_num(array.astype(np.float32), copy=False, posinf=0, neginf=0)
    brightest = 65535 if array.dtype.str[1:] == "u2" else float(values.max())
    values *= 255 / next(white for white in (1, 255, 65535, brightest) if brightest <= white)
    return values.round(out=values).clip(0, 255, out=values).astype(np.uint8)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        grey = _to_8_bits(values.astype(np.uint16) if image.format == "PPM" and image.mode == "I" else values)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    elif image.mode == "CMYK" and image.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError):  # viewers ignore a damaged profile
            profile = io.BytesIO(image.info["icc_profile"])
            image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB") or image  # type: ignore[arg-type]
    if image.has_transparency_data:
        rgba = image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(rgba, mask=rgba)
    return image if image.mode == "RGB" else image.convert("RGB")
