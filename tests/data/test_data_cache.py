"""The cache gives a fresh read's pixels, stays within its bound, and can only ever cost a miss."""

import os
import pickle
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from fgvc_fast.data import cache, copies, verify
from fgvc_fast.data.cache import DiskCache, ViewCache
from fgvc_fast.data.images import content_digest, read_view
from fgvc_fast.data.prepare import prepare
from fgvc_fast.errors import InputError

ENTRY = 4 * 4096 / cache.VIEW_SHARE  # of FGVC_CACHE_GB, for a view of 64 x 64


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setenv("FGVC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "KEEP_FREE_BYTES", 0)
    paths = [tmp_path / "photos" / "ab"[i % 2] / f"{i}.bmp" for i in range(12)]
    for i, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(i).integers(0, 256, (50, 70, 3), np.uint8)).save(path)
    return [str(path) for path in paths]


@pytest.fixture
def misses(monkeypatch):
    seen = []
    monkeypatch.setattr(cache, "read_view", lambda path, *rest: seen.append(path) or read_view(path, *rest))
    return seen


def entries(tmp_path):
    return sorted((tmp_path / "cache" / "views").glob("??/*"))


def test_a_hit_equals_a_fresh_read(photos, misses):
    for side, trim in [(64, 0), (64, 10), (32, 0)] * 2:
        view = ViewCache(side).read(photos[0], trim)
        assert np.array_equal(view.pixels, read_view(photos[0], side, trim).pixels) and view.pixels.flags.writeable
        assert (view.width, view.height) == (70, 50 - trim)
    assert len(misses) == 3


def test_a_rewritten_file_is_noticed_even_with_its_old_size_and_time(photos):
    ViewCache(64).read(photos[0])
    before = os.stat(photos[0])
    time.sleep(0.02)
    Image.new("RGB", (70, 50), "white").save(photos[0])
    os.utime(photos[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ViewCache(64).read(photos[0]).pixels.min() == 255


def test_a_file_of_equal_size_and_times_at_the_same_path_is_another_photo(photos, tmp_path, monkeypatch):
    def at_one_moment(path):
        status = os.stat(path)
        same = {"st_dev": status.st_dev, "st_size": status.st_size, "st_mtime_ns": 1, "st_ctime_ns": 1}
        return SimpleNamespace(st_ino=status.st_ino, **same)

    monkeypatch.setattr(cache, "stat_photo", at_one_moment)
    os.rename(photos[1], tmp_path / "photos/b/0.bmp")
    before = prepare(tmp_path / "photos").table.set_index("path").digest
    for old, new in ("ac", "ba", "cb"):
        os.rename(tmp_path / "photos" / old, tmp_path / "photos" / new)
    assert np.array_equal(ViewCache(64).read(photos[0]).pixels, read_view(photos[0], 64).pixels)
    after = prepare(tmp_path / "photos").table.set_index("path").digest
    assert after[photos[0]] == content_digest(photos[0]) != before[photos[0]]


def test_small_entries_take_few_locks_and_stay_within_their_share(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("FGVC_CACHE_GB", "0.02")
    locks, lock = [], cache.FileLock
    monkeypatch.setattr(cache, "FileLock", lambda path: locks.append(path) or lock(path))
    store, keys = DiskCache("features", 0.25), [f"{i:04x}"[::-1] for i in range(1300)]
    for key in keys:
        store.put(key, key.encode() * 750)
    kept = [key for key in keys if store.has(key)]
    assert 0.95 * 5e6 < len(kept) * 4096 <= 5e6 and len(locks) < len(kept) / 10
    assert all(store.get(key) == key.encode() * 750 for key in kept) and store.get(keys[-1]) is None


def test_each_photo_is_decoded_once_and_not_at_all_in_a_second_run(photos, misses, tmp_path, monkeypatch):
    decoded, decode = [], verify.decode
    monkeypatch.setattr(verify, "decode", lambda *job: decoded.append(1) or decode(*job))
    first = prepare(tmp_path / "photos")
    for name in ("read_bytes", "count_pixels"):
        monkeypatch.setattr(verify, name, None)
    monkeypatch.setattr(copies, "near_pairs", None)
    second = prepare(tmp_path / "photos")
    for path in photos:
        assert np.array_equal(ViewCache(second.side).read(path).pixels, read_view(path, second.side).pixels)
    assert (len(decoded), misses) == (12, [])
    assert first.table.equals(second.table)


def test_a_full_cache_keeps_this_runs_entries_and_evicts_older_ones(photos, misses, tmp_path, monkeypatch):
    monkeypatch.setenv("FGVC_CACHE_GB", str(4.5 * ENTRY / 1e9))
    views = ViewCache(64)
    for path in photos[:6] * 2:
        views.read(path)
    assert misses == photos[:6] + photos[4:6]
    time.sleep(0.02)
    views.begin_run()
    misses.clear()
    for path in photos[8:] * 2:
        views.read(path)
    assert misses == photos[8:]
    assert len(entries(tmp_path)) == 4


def test_a_cut_entry_is_a_miss(photos, tmp_path):
    expected = ViewCache(64).read(photos[0]).pixels
    for length in (0, 100):
        os.truncate(entries(tmp_path)[0], length)
        assert np.array_equal(ViewCache(64).read(photos[0]).pixels, expected)


def test_an_unusable_or_full_disk_only_means_no_caching(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "KEEP_FREE_BYTES", 10**18)
    assert len(prepare(tmp_path / "photos").table) == 12 and not entries(tmp_path)
    monkeypatch.setenv("FGVC_CACHE", os.path.join(photos[0], "below a file"))
    assert len(prepare(tmp_path / "photos").table) == 12
    assert ViewCache(64).read(photos[0]).width == 70


def test_a_pickle_holds_no_path(photos, tmp_path):
    content = pickle.dumps(ViewCache(64))
    assert tmp_path.name.encode() not in content and pickle.loads(content).side == 64


def test_a_wrong_bound_is_named(monkeypatch):
    monkeypatch.setenv("FGVC_CACHE_GB", "lots")
    with pytest.raises(InputError, match="FGVC_CACHE_GB is 'lots'"):
        ViewCache(64)


def test_processes_killed_while_they_share_the_cache_leave_it_right(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("FGVC_CACHE_GB", str(5.5 * ENTRY / 1e9))
    script = """
import itertools, sys
from fgvc_fast.data import cache
cache.KEEP_FREE_BYTES = 0
views = cache.ViewCache(64)
for step, path in enumerate(itertools.cycle(sys.argv[1:])):
    views.begin_run()
    views.read(path)
    if step == 30:
        print(flush=True)
"""
    command = [sys.executable, "-c", script, *photos]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as a, subprocess.Popen(command, stdout=subprocess.PIPE) as b:
        a.stdout.readline(), b.stdout.readline()
        running = a.poll(), b.poll()
        a.kill(), b.kill()
    assert running == (None, None)
    assert 0 < len(entries(tmp_path)) <= 7  # five, and one that each was writing during the other's recount
    for path in photos:
        assert np.array_equal(ViewCache(64).read(path).pixels, read_view(path, 64).pixels)
