"""The one photo reader, shared by training and prediction. A photo comes out as a viewer would show it."""

import hashlib
import io
import math
import os
import stat
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from fgvc_fast.data.colours import from_array, to_rgb, to_srgb
from fgvc_fast.data.limits import MAX_PHOTO_BYTES, MAX_PIXELS
from fgvc_fast.errors import InputError

with suppress(ImportError):  # the `heic` extra
    import pillow_heif

    pillow_heif.register_heif_opener()

PHOTO_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .tif .tiff .bmp .gif .ppm .pgm .pbm .pnm .jp2 .avif .heic .heif".split()  # noqa: SIM905
)
RAW_SUFFIXES = frozenset(
    ".3fr .arw .cr2 .cr3 .crw .dcr .dng .erf .iiq .kdc .mos .mrw .nef .nrw .orf .pef .raf .raw .rw2 .srw .x3f".split()  # noqa: SIM905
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
_GREEDY_FORMATS = ("WEBP", "JPEG2000", "AVIF")  # their decoders hold some four copies of the pixels
_HUGE_PIXELS = 25_000_000  # decoded one at a time and reduced at once, so that memory stays near one copy
_huge = threading.Lock()
_BLOCK = 1_000_000  # bytes read at a time from an open file
_WHOLE = (0.0, 0.0, 1.0, 1.0)

Item = str | Path | bytes | BinaryIO | Image.Image | np.ndarray


@dataclass(frozen=True)
class View:
    """A whole upright photo squashed to a square, with the size it had (after any trim)."""

    pixels: np.ndarray  # side x side x 3, uint8, RGB
    width: int
    height: int


@dataclass(frozen=True)
class Decoded:
    """An upright photo, or a part of one, at no less than the scale asked for, and the whole photo's full size."""

    pixels: np.ndarray  # height x width x 3, uint8, RGB under `profile`
    profile: bytes | None
    width: int
    height: int  # after any trim

    def view(self, side: int) -> View:
        """The pixels squashed to a square, in sRGB."""
        # Two steps, because OpenCV's area filter stops antialiasing as soon as either axis grows.
        shrunk = min(side, self.pixels.shape[1]), min(side, self.pixels.shape[0])
        pixels = to_srgb(cv2.resize(self.pixels, shrunk, interpolation=cv2.INTER_AREA), self.profile)
        if shrunk != (side, side):
            pixels = cv2.resize(pixels, (side, side), interpolation=cv2.INTER_CUBIC)
        return View(pixels, self.width, self.height)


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
    return decode(item, side, trim).view(side)


def read_region(item: Item, box: Sequence[float], side: int, trim: int = 0) -> np.ndarray:
    """What lies in `box` (x0, y0, x1, y1 as fractions of the upright, trimmed photo), as `side` x `side` x 3 bytes."""
    return decode(item, side, trim, box).view(side).pixels


def decode(item: Item, side: int, trim: int = 0, box: Sequence[float] = _WHOLE) -> Decoded:
    """The pixels of `box`. A JPEG is decoded at the smallest scale that keeps `side` of them across it."""
    x0, y0, x1, y1 = box = tuple(min(1.0, max(0.0, float(edge))) for edge in box)
    with _opened(item) as image:
        size = image.size
        wanted = [math.ceil(side / max(extent, 1e-6)) for extent in (x1 - x0, y1 - y0)]
        if image is not item and image.format != "PNG":  # the caller's own image must keep its size
            image.draft(None, (wanted[1], wanted[0]) if _orientation(image) >= 5 else (wanted[0], wanted[1]))
        huge = image.width * image.height > _HUGE_PIXELS
        with _huge if huge else nullcontext():
            orientation = _orientation(image)
            image.load()
            width, height = size[::-1] if orientation >= 5 else size
            if height <= trim:
                raise InputError(f"only {height} pixels high, with {trim} to cut off")
            left, top, right, bottom = stored = _stored_box(box, image.size, orientation, height - trim, height)
            steps = [max(1, length // (4 * side)) if huge else 1 for length in (right - left, bottom - top)]
            rgb = to_rgb(image, stored, (steps[0], steps[1]))
            pixels = np.asarray(rgb.transpose(_TURNS[orientation]) if orientation in _TURNS else rgb)
            profile = image.info.get("icc_profile")
            if image is not item:
                image.close()  # frees its pixels before the next huge photo is let in
        return Decoded(pixels, profile, width, height - trim)


def upright(item: Item, longest: int) -> Image.Image:
    """The photo in sRGB with its own aspect, reduced until no side exceeds `longest`."""
    decoded = decode(item, longest)
    picture = Image.fromarray(decoded.pixels)
    picture.thumbnail((longest, longest))
    return Image.fromarray(to_srgb(np.asarray(picture), decoded.profile))


def count_pixels(path: str | Path) -> int:
    """Width times height, from the photo's header."""
    with _opened(path) as image:
        return image.width * image.height


def content_digest(path: str | Path) -> str:
    """The SHA-256 of a photo's file."""
    stat_photo(path)
    with _reasons(), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stat_photo(path: str | Path) -> os.stat_result:
    """The status of a file that could hold a photo."""
    with _reasons():
        status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise InputError("not a file")
    _refuse_raw(path)
    if not status.st_size:
        raise InputError("empty file")
    if status.st_size > MAX_PHOTO_BYTES:
        raise InputError(f"too large: {status.st_size / 1e9:.1f} GB, and the limit is {MAX_PHOTO_BYTES / 1e9:g} GB")
    return status


def read_bytes(file: str | Path | BinaryIO) -> bytes:
    """The content of a photo's file. An open one is read from its start, as Pillow reads it."""
    if isinstance(file, str | Path):
        stat_photo(file)
        with _reasons():
            return Path(file).read_bytes()
    if isinstance(file, io.TextIOBase) or getattr(file, "closed", False):
        raise InputError('a file must be open in binary mode: open(path, "rb")')
    _refuse_raw(str(getattr(file, "name", "")))
    with _reasons():
        with suppress(AttributeError, OSError):  # a stream cannot go back
            file.seek(0)
        content = b"".join(islice(iter(lambda: file.read(_BLOCK), b""), MAX_PHOTO_BYTES // _BLOCK + 1))
    if len(content) > MAX_PHOTO_BYTES:
        raise InputError(f"too large: the limit is {MAX_PHOTO_BYTES / 1e9:g} GB")
    return content


def _refuse_raw(name: str | Path) -> None:
    """By name, because many raw files open as a TIFF that holds only their small preview."""
    if os.path.splitext(name)[1].lower() in RAW_SUFFIXES:
        raise InputError("a camera raw file, which is not read: export it as JPEG or TIFF")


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
        item = from_array(item)
    elif isinstance(item, str | Path):
        stat_photo(item)
    elif not isinstance(item, bytes | Image.Image):
        if not hasattr(item, "read"):
            raise InputError(f"not a path, bytes, binary file, PIL image or array, but {type(item).__name__}")
        item = read_bytes(item)
    if isinstance(item, bytes) and not item:
        raise InputError("empty file")
    file = io.BytesIO(item) if isinstance(item, bytes) else item
    with (
        _pillow_settings,
        _reasons(),
        nullcontext(file) if isinstance(file, Image.Image) else Image.open(file, formats=_FORMATS) as image,
    ):
        limit = MAX_PIXELS // 4 if image.format in _GREEDY_FORMATS else MAX_PIXELS
        if image.width * image.height > limit:
            kind = f" for {image.format}: save it as JPEG" * (limit < MAX_PIXELS)
            raise InputError(
                f"too large: {image.width} x {image.height} pixels, and the limit is {limit // 10**6} megapixels{kind}"
            )
        if not image.width * image.height:
            raise InputError("empty image")
        yield image


def _orientation(image: Image.Image) -> int:
    """The EXIF orientation (1 to 8) that is still to be applied: Pillow turns a TIFF by itself."""
    if image.format == "PNG":
        image.load()  # its EXIF may follow the pixels, and damage there must not pass for damaged EXIF
    orientation = 1
    with suppress(SyntaxError, ValueError, TypeError, struct.error):  # viewers ignore damaged EXIF
        orientation = int(image.getexif().get(0x0112, 1))
    return orientation if orientation in _TURNS and image.format != "TIFF" else 1


def _stored_box(
    box: Sequence[float], size: tuple[int, int], orientation: int, kept: int, full: int
) -> tuple[int, int, int, int]:
    """At least one pixel of an image of stored `size`, for fractions of the top `kept` of its `full` upright rows."""

    def span(low: float, high: float, length: int, mirrored: bool) -> tuple[int, int]:
        start = min(round(low), length - 1)
        stop = max(round(high), start + 1)
        return (length - stop, length - start) if mirrored else (start, stop)

    width, height = size[::-1] if orientation >= 5 else size
    rows = height * kept / full
    x = span(box[0] * width, box[2] * width, width, orientation in (2, 3, 6, 7))
    y = span(box[1] * rows, box[3] * rows, height, orientation in (3, 4, 7, 8))
    return (y[0], x[0], y[1], x[1]) if orientation >= 5 else (x[0], y[0], x[1], y[1])
