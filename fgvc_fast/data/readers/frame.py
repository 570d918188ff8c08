"""DataFrames, with paths or with the photos themselves in a column."""

import hashlib
import io
import os
import uuid
from pathlib import PureWindowsPath

import pandas as pd
from PIL import Image

from fgvc_fast.data.cells import Rows, as_text, check_shape
from fgvc_fast.data.folders import absolute, is_photo
from fgvc_fast.errors import InputError
from fgvc_fast.files import cache_folder


def frame_rows(frame: pd.DataFrame) -> Rows:
    """The rows as text, with the column names as row 0. An index that is more than numbers counts as a column."""
    if frame.index.name or not pd.api.types.is_numeric_dtype(frame.index):
        frame = frame.reset_index(allow_duplicates=True)
    check_shape(*frame.shape)
    rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    return enumerate(
        [value if type(value) is str else as_text(as_path(value)) for value in row]
        for part in ([frame.columns], rows)
        for row in part
    )


def as_path(value: object) -> object:
    """For a photo (bytes, a PIL image, Hugging Face's `{bytes, path}`) the path of a file; any other value as it is."""
    if isinstance(value, dict) and value.keys() <= {"bytes", "path"}:
        content, name = value.get("bytes"), value.get("path") or ""
        return _stored(content, name) if isinstance(content, bytes) else name
    if isinstance(value, Image.Image):
        photo = value if value.mode in ("RGB", "RGBA", "L", "P", "I;16") else value.convert("RGB")
        photo.save(stream := io.BytesIO(), "PNG", compress_level=1, exif=value.getexif())
        return _stored(stream.getvalue())
    if isinstance(value, bytes):  # short ones are text, as NumPy and HDF5 keep it
        return _stored(value) if len(value) > 50 and b"\0" in value else value.decode(errors="replace")
    return value


def _stored(content: bytes, name: str = "") -> str:
    """The path of `content` in the cache, written on first use. It keeps its name, where it has one."""
    name = PureWindowsPath(name.replace("\0", "")).name[-60:]
    if not is_photo(name):
        name = "photo.png" if content.startswith(b"\x89PNG") else "photo.jpg"
    path = absolute(cache_folder()) / "embedded" / hashlib.sha256(content).hexdigest()[:24] / name
    try:
        if not path.exists() or path.stat().st_size != len(content):
            path.parent.mkdir(parents=True, exist_ok=True)
            (partial := path.with_name(uuid.uuid4().hex)).write_bytes(content)
            os.replace(partial, path)
    except OSError as error:
        raise InputError(
            f"holds photos that cannot be written to {path.parents[1]}: {error.strerror}. "
            "Free some space, or set FGVC_CACHE."
        ) from error
    return str(path)
