"""Copies stay on one side and out of scores; photos that only look alike do not count as copies."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from copy_makers import COPIES, next_frame, specimen
from PIL import Image, ImageDraw

from fgvc_fast.data import neighbours
from fgvc_fast.data.copies import Seen
from fgvc_fast.data.fingerprints import fingerprint, turned
from fgvc_fast.data.prepare import prepare
from fgvc_fast.data.synthetic import draw_background
from fgvc_fast.options import DataOptions


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def birds(table):
    """The demo's 40 training photos by class and name."""
    paths = sorted(table.parent.glob("photos/train/*/*.jpg"))
    return {f"{path.parent.name}/{path.stem}": Image.open(path).convert("RGB") for path in paths}


def save(photos, folder, suffix=".jpg", **options):
    for name, photo in photos.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        photo.save(f"{folder}/{name}{suffix}", **options)


def scored(data, **options):
    return prepare(data, DataOptions(**options), splits=("test",)).table


def test_every_kind_of_copy_shares_its_originals_unit_and_is_recognised_later(birds):
    rng = np.random.default_rng(0)
    save(birds, "d", quality=92)
    clean = prepare("d").table
    assert clean.unit.is_unique and (clean.split == "valid").sum() == 8
    seen = Seen.from_arrays(Seen.of(clean[::2]).to_arrays())
    for number, make in enumerate(COPIES.values()):
        save({name: make(photo, rng) for name, photo in birds.items()}, "d", f"-{number}.jpg", quality=60)
    table = prepare("d").table
    later = table[~table.digest.isin(clean.digest)]
    expected = np.repeat([True, False] * 20, len(COPIES)).tolist()
    assert seen.holds(later).tolist() == seen.holds(later.assign(label="")).tolist() == expected
    originals = table.groupby(table.path.str.extract(r"(\w+_\d{3})[-.]")[0])
    assert originals.unit.nunique().max() == originals.split.nunique().max() == 1 and table.unit.nunique() == 40
    assert (table.split == "valid").sum() == 8 * (1 + len(COPIES))


@pytest.mark.parametrize("turn", range(8))
def test_a_turned_fingerprint_is_that_of_the_turned_photo(birds, turn):
    pixels = np.asarray(next(iter(birds.values())).resize((128, 128)))
    other = pixels[:: -1 if turn & 2 else 1, :: -1 if turn & 1 else 1]
    other = np.ascontiguousarray(other.swapaxes(0, 1) if turn & 4 else other)
    own, expected = (np.frombuffer(fingerprint(each), np.int8)[None] for each in (pixels, other))
    assert (np.abs(turned(own, turn).astype(int) - expected) > 1).sum() <= 4  # the last few have no transposed twin


def test_classes_that_are_each_others_mirror_image_are_not_copies(birds):
    photos = list(birds.values())[:10]
    save({f"left/{number}": photo for number, photo in enumerate(photos)}, "d")
    save({f"right/{number}": COPIES["mirrored"](photo, None) for number, photo in enumerate(photos)}, "d")
    assert prepare("d").table.unit.is_unique


def test_smaller_copies_leave_the_split_as_it_was(birds):
    save(birds, "d")
    before = prepare("d").table
    save({name: photo.resize((80, 80)) for name, photo in birds.items()}, "d", "-small.png")
    after = prepare("d", side=96).table.set_index("path")
    assert after.split[before.path].tolist() == before.split.tolist()


def test_copies_across_a_given_split_are_reported_and_left_out(birds):
    names = list(birds)
    save({name: birds[name] for name in names[1:]}, "d/train", quality=92)
    save({names[0]: birds[names[0]], names[1]: birds[names[1]].resize((90, 90))}, "d/valid")
    save({"ruby/relabelled": birds[names[2]], "ruby/commented": birds[names[3]]}, "d/test", quality=92, comment="hi")
    save({"ruby/relabelled": birds[names[2]].resize((100, 100))}, "d/test", quality=85)
    result = prepare("d")
    reasons = [problem.reason.split("/")[0].strip() for problem in result.problems]
    assert reasons.count("duplicate: this valid photo is a near copy of the train photo") == 1
    assert reasons.count("duplicate: this test photo is a near copy of the train photo") == 2
    assert sum(reason.startswith("two labels") for reason in reasons) == 2
    assert result.summary() == "42 photos in 4 classes (39 train, 1 valid, 2 test), 1 skipped"
    assert Seen.of(result.table[result.table.split == "train"]).holds(scored("d")).all()


def test_roboflows_copies_go_by_name_within_a_class(birds):
    numbered = {f"{name.split('/')[0]}/{name[-1]}_jpg.rf.": photo for name, photo in birds.items()}
    save(numbered, "d", "0a1b.jpg")
    seen = Seen.of(prepare("d").table.query("label != 'gold'"))
    for folder in "de":
        save({name: photo.rotate(90) for name, photo in numbered.items()}, folder, "2c3d.jpg")
    assert prepare("d").table.unit.value_counts().tolist() == [2] * 40
    assert seen.holds(scored("e")).tolist() == [False] * 10 + [True] * 30


@pytest.mark.parametrize("background", ["white", "black"])
@pytest.mark.parametrize("count", [6, 60])
def test_specimens_on_a_plain_background_are_not_copies(background, count):
    rng = np.random.default_rng(count)
    photos = {f"{i % 3}/{i}": specimen(rng, i % 3, background) for i in range(count)}
    save(photos | {"0/small": photos["0/0"].resize((128, 128))}, "d")
    assert prepare("d").table.unit.nunique() == count


def test_small_subjects_before_one_camera_are_not_copies_but_their_bursts_are():
    rng, photos = np.random.default_rng(0), {}
    background = draw_background(rng, 192)
    for place in range(36):
        for colour in ("red", "white"):
            photo = photos[f"{colour}/{place}"] = background.copy()
            x, y = 4 + 32 * (place % 6), 4 + 32 * (place // 6)
            ImageDraw.Draw(photo).ellipse([x, y, x + 24, y + 16], colour)
    save(photos, "d")
    result = prepare("d")
    assert result.table.unit.is_unique and not result.problems
    save({name: next_frame(photos[name], rng) for name in ("red/14", "red/21")}, "e")
    assert Seen.of(result.table).holds(scored("e")).all()


def test_an_observation_is_known_by_its_photos_and_never_by_its_name(rows):
    rows = rows[["path", "label", "split"]].assign(seq=np.arange(len(rows)))
    rows.loc[10, "seq"] = 0  # a test photo of the first training photo's observation
    table = prepare(rows, DataOptions(group_col="seq")).table
    seen = Seen.of(table[table.split == "train"])
    test = scored(rows, group_col="seq")
    assert test.path[seen.holds(test)].tolist() == [rows.path[10]]
    assert not seen.holds(scored(rows[rows.split == "test"], group_col="seq")).any()
    given = prepare(rows.replace({"test": "valid"}), DataOptions(group_col="seq"))
    assert set(rows.path) - set(given.table.path) == {rows.path[10]}


def test_seen_is_a_compact_set_of_photos(rows):
    table = prepare(rows).table
    first, rest, everything = Seen.of(table[:9]), Seen.of(table[9:]), Seen.of(table[::-1])
    assert first | rest == everything != first and everything >= first and not first >= rest
    assert (len(everything), everything.digests) == (56, set(table.digest))
    arrays = everything.to_arrays()
    assert all(np.array_equal(arrays[name], array) for name, array in (rest | first).to_arrays().items())
    assert sum(array.nbytes for array in arrays.values()) < 500 * 56
    assert not any(word in arrays["marks"].tobytes() for word in (b"gold", b".jpg"))
    assert Seen.from_arrays(Seen().to_arrays()) == Seen() and not Seen().holds(table).any()
    assert Seen.from_digests(first.digests).holds(table).tolist() == [True] * 9 + [False] * 47
    assert first.holds(table[:0]).shape == (0,) and len(Seen.of(table[:0])) == 0
    assert first.holds(pd.concat([table[:1], table[-1:]])[["path", "digest", "fingerprint"]]).tolist() == [True, False]


@pytest.mark.parametrize("spread", [1, 1e-3])
def test_cells_find_a_planted_neighbour_without_comparing_every_pair(spread, monkeypatch):
    monkeypatch.setattr(neighbours, "_CELL", 16)
    compared, search = [], neighbours._search
    monkeypatch.setattr(neighbours, "_search", lambda a, b, n: compared.append(len(a) * len(b)) or search(a, b, n))
    rng = np.random.default_rng(0)
    half = rng.standard_normal((2000, 32))
    vectors = (1 + spread * np.vstack([half, half + 0.3 * rng.standard_normal(half.shape)])).astype(np.float32)
    found = neighbours.nearest(vectors, np.arange(4000), 3)
    assert (found[:, 0] == (np.arange(4000) + 2000) % 4000).mean() > 0.98
    assert sum(compared) < 4000**2 / 2
