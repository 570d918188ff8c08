"""The one rule for writers, and replacing a file on a drive that has a trash."""

import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from drive import Drive, Killed
from PIL import Image

from fgvc_fast import InputError
from fgvc_fast.files import WriteError, claim, claim_folder, recover, remove, replacing


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text, **how):
    with claim(path, **how) as file, replacing(file) as partial:
        partial.write_text(text)


@pytest.mark.parametrize("alias", [os.link, os.symlink])
def test_an_input_is_refused_under_any_name(alias):
    Path("labels.csv").write_text("mine")
    alias("labels.csv", "other.csv")
    for name in ("labels.csv", "other.csv", Path("labels.csv").resolve()):
        with pytest.raises(InputError, match="is also an input"):
            write(name, "lost", inputs=[None, "gone.csv", "./labels.csv"], overwrite=True, own=lambda _: True)
    alias("labels.csv", "model.safetensors")
    with pytest.raises(InputError, match="is also an input"), claim_folder(".", inputs=["labels.csv"]):
        pass
    assert Path("other.csv").read_text() == "mine"


def test_only_a_makers_own_unedited_file_is_replaced_without_overwrite():
    write("a.csv", "one", maker="first")
    write("a.csv", "two", maker="first")
    with pytest.raises(InputError, match="--overwrite"):
        write("a.csv", "lost", maker="second")
    Path("a.csv").write_text("two, corrected")
    with pytest.raises(InputError, match="--overwrite"):
        write("a.csv", "lost", maker="first")
    write("a.csv", "three", own=lambda path: path.read_text() == "two, corrected")
    write("a.csv", "four", overwrite=True)
    assert Path("a.csv").read_text() == "four" and os.listdir() == ["a.csv"]


@pytest.mark.parametrize("name", ["cut.jpg", "photo.csv", "run/model.json", "run/problems.csv", "link.csv"])
def test_photos_and_a_runs_files_outlast_overwrite(name):
    Path("run").mkdir()
    for file in ("cut.jpg", "run/model.json", "run/problems.csv"):
        Path(file).write_text("mine")
    Image.new("RGB", (4, 4)).save("photo.csv", "PNG")
    os.symlink("run/model.json", "link.csv")
    before = Path(name).read_bytes()
    with pytest.raises(InputError, match="is a photo|belongs to the run"):
        write(name, "lost", overwrite=True)
    assert Path(name).read_bytes() == before


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write("~/p.csv", "rows")
    assert os.listdir() == ["home"] and Path("home/p.csv").read_text() == "rows"


@pytest.mark.parametrize("claimer", [claim, claim_folder])
def test_a_claim_fails_before_the_work_and_leaves_no_folder(claimer):
    Path("file").touch()
    with pytest.raises(WriteError, match="could not be written"), claimer("file/below/out"):
        pytest.fail("the work began")
    with pytest.raises(KeyError), claimer("new/below/out"):
        raise KeyError
    assert os.listdir() == ["file"]


def test_a_second_process_is_refused_until_the_first_is_killed(tmp_path):
    script = "from fgvc_fast.files import claim\nwith claim('a.csv'): print(flush=True); input()"
    env = os.environ | {"FGVC_CACHE": "elsewhere", "TMPDIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1, env=env) as first:
        assert first.stdout.readline()
        with pytest.raises(InputError, match="Another process is writing"):
            write(tmp_path / "a.csv", "second")
        first.kill()
    assert os.listdir() == []
    with claim("a.csv"):
        write("a.csv", "nested")
        with pytest.raises(InputError, match="Another process"):
            ThreadPoolExecutor().submit(write, "a.csv", "thread", overwrite=True).result()
    assert Path("a.csv").read_text() == "nested"


def save(path, version):
    with replacing(path, recycle=True) as partial:
        partial.write_text(f"{version:>1000}")


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS cannot tell whether a file is mapped")
@pytest.mark.parametrize("first", range(6))
def test_kills_at_any_step_leave_a_whole_version_and_no_trash(first, monkeypatch):
    drive, path = Drive(monkeypatch), Path("checkpoint.pt")
    for second in range(9):
        drive.steps = float("inf")
        save(path, 0)
        assert os.listdir() == [path.name]
        for version, drive.steps in enumerate((first, second), 1):
            before = recover(path).read_text()
            try:
                save(path, version)
                assert int(path.read_text()) == version
            except Killed:
                assert recover(path).read_text() in (before, f"{version:>1000}")
    drive.steps = first
    with suppress(Killed):
        remove(path)
    assert not recover(path).exists() or recover(path).stat().st_size == 1000
    drive.steps = float("inf")
    remove(path)
    assert (drive.trash, os.listdir()) == (0, [])


@pytest.mark.parametrize("change", [remove, lambda path: save(path, 2)])
def test_links_and_readers_keep_the_version_they_have(change):
    linked, mapped, link, target = map(Path, ("linked", "mapped", "link", "target"))
    for path in (linked, mapped, target):
        save(path, 1)
    os.link(linked, "backup")
    link.symlink_to(target)
    with open(mapped, "rb") as file:
        view = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    for path in (linked, mapped, link):
        change(path)
    assert view.size() == 1000 and int(view[:]) == int(Path("backup").read_text()) == int(target.read_text()) == 1
