"""Photos load as a viewer shows them, and bad ones give a reason."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps

from fgvc_fast.data import colours, images
from fgvc_fast.data.images import read_region, read_view, upright
from fgvc_fast.errors import InputError


def corners(width=96, height=64):
    """Four colours, one a quadrant."""
    colours = np.array([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [250, 250, 0]]], np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST)


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def distance(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(tmp_path, kind, orientation):
    stored = corners()
    stored.getexif()[0x0112] = orientation
    expected = ImageOps.exif_transpose(stored)
    path = tmp_path / "photo"
    path.write_bytes(encoded(corners(), kind, exif=stored.getexif().tobytes()))
    with Image.open(path) as opened:
        for item in (path, path.read_bytes(), opened, opened):
            view = read_view(item, 32)
            assert (view.width, view.height) == expected.size
            assert distance(view.pixels, expected.resize((32, 32), Image.Resampling.BOX)) < 12


@pytest.mark.parametrize(
    ("image", "kind", "options", "colour"),
    [
        (Image.new("L", (9, 7), 80), "JPEG", {}, (80, 80, 80)),
        (Image.new("1", (9, 7), 1), "BMP", {}, (255, 255, 255)),
        (Image.new("CMYK", (9, 7), (255, 0, 0, 0)), "JPEG", {}, (0, 255, 255)),
        (Image.new("CMYK", (9, 7), (255, 0, 0, 0)), "JPEG", {"icc_profile": b"damaged"}, (0, 255, 255)),
        (Image.new("RGBA", (9, 7), (255, 0, 0, 128)), "PNG", {}, (255, 127, 127)),
        (Image.new("LA", (9, 7), (0, 0)), "PNG", {}, (255, 255, 255)),
        (Image.new("P", (9, 7), (9, 90, 200)), "GIF", {}, (9, 90, 200)),
        (Image.new("P", (9, 7), (9, 90, 200)), "PNG", {"transparency": 0}, (255, 255, 255)),
        (Image.new("I;16", (9, 7), 100 * 257), "PNG", {}, (100, 100, 100)),
        (Image.new("I;16", (9, 7), 100 * 257), "TIFF", {}, (100, 100, 100)),
        (Image.new("I;16", (9, 7), 200), "PPM", {}, (1, 1, 1)),
        (Image.new("F", (9, 7), 0.2), "TIFF", {}, (51, 51, 51)),
        (Image.new("RGB", (9, 7), "red"), "JPEG", {"exif": b"Exif\0\0damaged!"}, (255, 0, 0)),
    ],
)
def test_modes(image, kind, options, colour):
    pixels = read_view(encoded(image, kind, **options), 8).pixels
    assert np.abs(pixels.astype(int) - colour).max() <= 1
    assert (pixels.shape, pixels.dtype) == ((8, 8, 3), np.uint8)
    assert pixels.flags.c_contiguous and pixels.flags.writeable


def test_arrays_are_read_and_never_shared():
    array = np.array(corners(32, 32))
    for item in (array, array / 255, array.astype(np.int64), array.astype(np.uint16) * 257):
        pixels = read_view(item, 32).pixels
        assert np.array_equal(pixels, array) and not np.shares_memory(pixels, item)
    with pytest.raises(InputError, match=r"height x width .* \(3, 32, 32\)"):
        read_view(array.transpose(2, 0, 1), 32)


@pytest.mark.parametrize("height", [20, 500])
def test_fine_stripes_become_grey_even_when_the_other_axis_grows(height):
    stripes = np.tile(np.array([0, 255], np.uint8), (height, 333))
    assert np.abs(read_view(stripes, 64).pixels - 127.5).max() < 15


def test_reduced_decoding_matches_a_full_one():
    content = encoded(Image.effect_mandelbrot((1600, 1200), (-2, -1, 1, 1), 50), "JPEG")
    with Image.open(io.BytesIO(content)) as opened:
        assert distance(read_view(content, 128).pixels, read_view(opened, 128).pixels) < 1
        assert opened.size == (1600, 1200)


def test_trim_cuts_the_bottom_off():
    view = read_view(encoded(corners(640, 640), "JPEG"), 32, trim=320)
    assert (view.width, view.height) == (640, 320)
    assert view.pixels[..., 2].mean() < 3


def test_upright_keeps_the_aspect():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert upright(encoded(corners(), "JPEG", exif=exif), 48).size == (32, 48)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_region_is_that_part_of_the_upright_trimmed_photo(kind, orientation):
    stored = NOISE.crop((0, 0, 8, 6)).resize((800, 600), Image.Resampling.BICUBIC)
    content = encoded(stored, kind, exif=turned(orientation))
    stored.getexif()[0x0112] = orientation
    shown = ImageOps.exif_transpose(stored)
    box = np.array([0.1, 0.3, 0.5, 0.95])
    expected = shown.resize((48, 48), Image.Resampling.BOX, tuple(box * ((shown.width, shown.height - 40) * 2)))
    assert distance(read_region(content, box, 48, trim=40), expected) < 3


def test_a_region_has_the_photos_own_detail_and_at_least_one_pixel():
    stripes = np.tile(np.repeat(np.array([0, 255], np.uint8), 2), (1024, 256))
    content = encoded(Image.fromarray(stripes), "JPEG", quality=95)
    assert distance(read_region(content, (0.5, 0.5, 0.5625, 0.5625), 64)[..., 0], stripes[:64, :64]) < 5
    assert read_region(corners(), (1, 1, 1, 1.2), 4).tolist() == [[[250, 250, 0]] * 4] * 4


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_an_rgb_profile_is_applied(kind):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    photo = Image.new("RGB", (40, 30), (200, 90, 20))
    content = encoded(photo, kind, icc_profile=swapped)
    for pixels in (read_view(content, 64).pixels, read_region(content, (0, 0, 0.5, 0.5), 8), upright(content, 16)):
        assert distance(pixels, (20, 90, 200)) < 2
    plain = read_view(encoded(NOISE, kind), 32).pixels
    for profile in (srgb, b"damaged"):
        assert np.array_equal(read_view(encoded(NOISE, kind, icc_profile=profile), 32).pixels, plain)


def test_an_open_file_is_one_photo(tmp_path):
    corners().save(path := tmp_path / "a.png")
    with open(path, "rb") as file:
        for item in (file, file, io.BytesIO(path.read_bytes())):
            assert np.array_equal(read_view(item, 32).pixels, read_view(path, 32).pixels)
    with open(path) as text, pytest.raises(InputError, match="binary mode"):
        read_view(text, 32)


def test_a_raw_file_is_refused_although_its_preview_would_open(tmp_path):
    corners().save(path := tmp_path / "a.NEF", "TIFF")
    with open(path, "rb") as file:
        for item in (path, file):
            with pytest.raises(InputError, match=r"camera raw.*export it as JPEG"):
                read_view(item, 32)


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16", "F"])
def test_a_huge_photo_is_converted_in_strips_to_the_same_view(mode, monkeypatch):
    ramp = np.linspace(0, 1, 603, dtype=np.float32)[:, None].repeat(500, 1)
    photo = {"F": Image.fromarray(ramp * 200), "I;16": Image.fromarray((ramp * 65535).astype(np.uint16))}.get(mode)
    content = encoded(photo or corners(500, 603).convert(mode), "TIFF" if mode == "F" else "PNG", exif=turned(6))
    whole = read_view(content, 16, trim=50)
    sizes, convert = [], colours._converted
    monkeypatch.setattr(colours, "_converted", lambda part, *rest: sizes.append(part.size) or convert(part, *rest))
    monkeypatch.setattr(colours, "_STRIP_PIXELS", 5000)
    monkeypatch.setattr(images, "_HUGE_PIXELS", 100_000)
    assert distance(read_view(content, 16, trim=50).pixels, whole.pixels) < 3
    assert max(map(np.prod, sizes)) <= 5000


def png_header(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)) + chunk(b"IDAT")
    )


NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        pytest.param(None, "missing file", id="missing"),
        pytest.param(b"", "empty file", id="empty"),
        pytest.param(b"<html>Not found</html>", "not an image", id="page"),
        pytest.param(png_header(60_000, 60_000), "too large: 60000 x 60000 pixels.*250 megapixels", id="huge"),
        *(pytest.param(encoded(NOISE, k)[:-400], "truncated", id=k) for k in ("JPEG", "PNG", "WEBP", "TIFF", "BMP")),
    ],
)
def test_bad_files_give_a_reason_whatever_pillow_is_set_to(tmp_path, monkeypatch, content, reason):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(InputError, match=reason):
        read_view(tmp_path / "a.jpg", 32)
    assert ImageFile.LOAD_TRUNCATED_IMAGES


@pytest.mark.filterwarnings("error")
def test_200_megapixels_load_and_leave_pillows_limit_alone():
    limit = Image.MAX_IMAGE_PIXELS
    view = read_view(encoded(Image.new("L", (16320, 12240), 90), "JPEG"), 64)
    assert (view.width, view.height, view.pixels.mean()) == (16320, 12240, 90)
    assert limit == Image.MAX_IMAGE_PIXELS
