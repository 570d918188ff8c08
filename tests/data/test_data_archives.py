"""Archives as sources, and downloads from a server on loopback."""

import hashlib
import io
import os
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pandas as pd
import pooch
import pytest
import requests

from fgvc_fast.data import sources
from fgvc_fast.data.readers import archive
from fgvc_fast.data.sources import photo_paths, read_source
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions

FILES = {"birds/a/1.jpg": "one", "birds/b/2.jpg": "two", "__MACOSX/birds/._a.jpg": ""}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    def get(url, **options):
        assert url.startswith("http://127.0.0.1:")
        return requests.request("get", url, **options)

    monkeypatch.setattr(requests, "get", get)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FGVC_CACHE", str(tmp_path / "cache"))


def pack(name, files, links=()):
    if name.endswith(".zip"):
        with zipfile.ZipFile(name, "w") as zipped:
            for member, text in files.items():
                zipped.writestr(member, text)
        return name
    with tarfile.open(name, "w:" + {"tar": "", "tgz": "gz"}.get(kind := name.rpartition(".")[2], kind)) as tar:
        for member, text in files.items():
            info = tarfile.TarInfo(member)
            info.size = len(text)
            tar.addfile(info, io.BytesIO(text.encode()))
        for member, kind, target in links:
            info = tarfile.TarInfo(member)
            info.type, info.linkname = kind, target
            tar.addfile(info)
    return name


def contents(data, **options):
    return [
        (Path(row.path).read_text(), row.label) for row in read_source(data, DataOptions(**options)).table.itertuples()
    ]


@pytest.mark.parametrize("name", ["my.birds.zip", "my.birds.tar", "my.birds.tgz", "my.birds.tar.gz", "my.birds.tar.xz"])
def test_an_archive_is_unpacked_once_and_again_when_changed(name, monkeypatch):
    unpackings, extract = [], archive.extract
    monkeypatch.setattr(archive, "extract", lambda *places: (unpackings.append(1), extract(*places)))
    pack(name, FILES)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(contents, [name] * 3)) == [[("one", "a"), ("two", "b")]] * 3
    source = read_source(name, DataOptions())
    assert (source.name, source.files, len(unpackings)) == ("my.birds", [Path.cwd() / name], 1)
    assert list(photo_paths(name, DataOptions())) == source.table.path.tolist()
    before = os.stat(name)
    os.replace(pack(f"new.{name}", FILES | {"birds/a/1.jpg": "uno"}), name)
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert contents(name)[0] == ("uno", "a")


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("utf-8", ["Gru\u0308nfink", "スズメ"]),
        ("cp850", ["Grünfink", "Rødhals"]),
        ("cp866", ["воробей", "синица"]),
        ("cp932", ["カラス", "スズメ"]),
        ("cp850", ["Mésange", "Pâtre"]),
        ("cp949", ["까치", "참새"]),
        ("gbk", ["喜鹊", "麻雀"]),
    ],
)
def test_zip_names_that_are_not_marked_as_utf8(encoding, labels):
    encoded = [label.encode(encoding) for label in labels]
    marks = [mark * len(name) for mark, name in zip("QZ", encoded, strict=True)]
    content = Path(pack("d.zip", {f"{mark}\\{n}.jpg": "x" for mark in marks for n in range(3)})).read_bytes()
    for mark, name in zip(marks, encoded, strict=True):
        content = content.replace(mark.encode(), name)
    Path("d.zip").write_bytes(content)
    assert read_source("d.zip", DataOptions()).labels == {label.replace("u\u0308", "ü") for label in labels}


def test_links_in_a_tar_stay_inside_it():
    Path("other.jpg").write_text("not in the archive")
    links = [
        ("birds/b/3.jpg", tarfile.LNKTYPE, "birds/a/1.jpg"),
        ("birds/b/4.jpg", tarfile.SYMTYPE, "2.jpg"),
        ("birds/b/5.jpg", tarfile.SYMTYPE, os.path.abspath("other.jpg")),
    ]
    assert contents(pack("d.tar", FILES, links)) == [("one", "a"), ("two", "b"), ("one", "b"), ("two", "b")]


@pytest.mark.parametrize("name", ["d.zip", "d.tgz"])
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a/../../out.jpg": "x"}, "cannot be unpacked safely"),
        ({"a/" * 1100 + "out.jpg": "x"}, "over 100 folders deep"),
        ({"out.jpg": "0" * 9999}, "over the limit"),
        ({"a": "", "a/out.jpg": ""}, "cannot be unpacked"),
    ],
)
def test_bad_archives_are_refused_and_leave_nothing(monkeypatch, name, files, message):
    monkeypatch.setattr(archive, "MAX_UNPACKED_BYTES", 5000)
    with pytest.raises(InputError, match=message):
        contents(pack(name, FILES | files))
    assert not list(Path().rglob("*.jpg"))


@pytest.mark.parametrize("name", ["d.zip", "d.tgz", "d.tar"])
def test_a_cut_archive_is_refused(name):
    content = Path(pack(name, {f"{n % 2}/{n}.jpg": os.urandom(5000).hex() for n in range(8)})).read_bytes()
    Path(name).write_bytes(content[: len(content) // 2])
    with pytest.raises(InputError, match="cut off, copy it again"):
        contents(name)


def test_a_table_beside_its_packed_photos():
    Path("d").mkdir()
    pack("d/photos.zip", FILES)
    Path("d/t.csv").write_text("path,label\n1.jpg,x\n2.jpg,y\n")
    with pytest.raises(InputError, match="add --root '.*photos.zip'"):
        contents("d/t.csv")
    assert contents("d/t.csv", root="d/photos.zip") == [("one", "x"), ("two", "y")]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        answer = self.server.answers.pop(0) if self.server.answers else "whole"
        self.send_response(404 if answer == "gone" else 200)
        self.send_header("Content-Length", len(self.server.content))
        self.end_headers()
        self.wfile.write(self.server.content[: 100 if answer == "cut" else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """A loopback server whose one file is the catalog's `cub`, and its mirror."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(pooch.core.time, "sleep", lambda seconds: None)
    monkeypatch.setattr(pooch.get_logger(), "disabled", True)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        content, host = Path(pack("served.tgz", FILES)).read_bytes(), f"http://127.0.0.1:{server.server_port}"
        digest = hashlib.md5(content).hexdigest()
        entry = {"name": "cub", "url": f"{host}/c.tgz", "checksum": f"md5:00|{digest}"}
        entry |= {"mirror": f"{host}/m.tgz", "mirror_checksum": f"size+md5-1mib:{len(content)}+{digest}"}
        vars(server).update(content=content, answers=[], asked=[])
        monkeypatch.setattr(sources, "read_catalog", lambda: pd.DataFrame([entry]))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("answers", "asked"), [(["cut"], ["/c.tgz"] * 2), (["gone"] * 3, ["/c.tgz"] * 3 + ["/m.tgz"])])
def test_a_download_is_tried_again_then_at_the_mirror_and_is_kept(server, answers, asked, capsys):
    server.answers = list(answers)
    for _ in range(2):
        assert contents("cub") == [("one", "a"), ("two", "b")]
    assert server.asked == asked and capsys.readouterr().out == ""


def test_a_wrong_checksum_is_refused(server):
    server.content += b"more"
    with pytest.raises(InputError, match="c.tgz.*not have the checksum.*m.tgz.*not have the checksum.*local copy"):
        contents("cub")
    assert not Path("cache/datasets/cub").exists()
