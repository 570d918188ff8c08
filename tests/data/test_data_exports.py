"""Data as other tools export it: read right, or refused with a mend that works."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image
from scipy.io import savemat

from fgvc_fast.data.sources import photo_paths, photo_table, read_source
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions

BIRDS = ["crow", "wren"] * 4  # the label of photo n


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (work := tmp_path / "home" / "work").mkdir(parents=True)
    monkeypatch.chdir(work)
    monkeypatch.setenv("FGVC_CACHE", str(tmp_path / "cache"))


def write(name, content=""):
    (path := Path("d", name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def photos(form, numbers=range(8)):
    for n in numbers:
        write(form.format(n=n, bird=BIRDS[n], k=n % 2, pair=n // 2), str(n))


def table(name, header, form, numbers=range(8)):
    rows = (form.format(n=n, bird=BIRDS[n], k=n % 2, j=1 - n % 2, pair=n // 2) for n in numbers)
    write(name, "".join(f"{line}\n" for line in [*filter(None, [header]), *rows]))


def read(data="d", **options):
    return read_source(data, DataOptions(**options))


def column(source, name="label"):
    """A column for the labelled photos, in the order of their numbers."""
    rows = source.table[source.table.label != ""]
    return [value for _, value in sorted(zip(rows.path.map(lambda p: Path(p).read_text()), rows[name], strict=True))]


def said(source):
    return "\n".join(map(str, [*source.notes, *source.problems]))


def refusal(data="d", **options):
    with pytest.raises(InputError) as caught:
        read(data, **options)
    message = str(caught.value)
    assert len(message) < 1900 and message.count("\n") < 20
    return message


def offered(message):
    """The labels that each pattern in a message gives."""
    return [column(read(label_pattern=pattern)) for pattern in re.findall(r"--label-pattern '(.*?)'", message)]


@pytest.mark.parametrize(
    ("first", "second", "split"),
    [
        ("train_mini/{bird}", "val/{bird}", "valid"),
        ("train2017/{bird}", "val2017/{bird}", "valid"),
        ("train/{bird}", "eval/{bird}", "valid"),
        ("Training Set/{bird}", "hold-out/{bird}", "test"),
        ("seg_train/seg_train/{bird}", "seg_test/seg_test/{bird}", "test"),
        ("v2/TrainImages/images/{bird}", "v2/TestImages/images/{bird}", "test"),
        ("{bird}/train", "{bird}/test", "test"),
    ],
)
def test_split_folders(first, second, split):
    photos(first + "/{n}.jpg", range(6))
    photos(second + "/{n}.jpg", [6, 7])
    assert (column(read()), column(read(), "split")) == (BIRDS, ["train"] * 6 + [split] * 2)


def test_eval_beside_valid_is_the_test_split():
    for name, numbers in {"train": range(4), "val": [4, 5], "eval": [6, 7]}.items():
        photos(name + "/{bird}/{n}.jpg", numbers)
    assert column(read(), "split")[3::2] == ["train", "valid", "test"]


@pytest.mark.parametrize(
    "forms",
    [
        ("colour/{bird}", "grey/{bird}"),
        ("train/{bird}", "later/{bird}"),
        ("cam1/{bird}", "cam2/{bird}"),
        ("train/north/{bird}", "train/south/{bird}"),
        ("images/{bird}", "masks/{bird}"),
    ],
)
def test_folders_that_can_be_read_in_two_ways(forms):
    photos(forms[0] + "/{n}.jpg", range(4))
    photos(forms[1] + "/{n}.jpg", range(4, 8))
    tops = [form.split("/")[-2] for form in forms for _ in range(4)]
    assert offered(refusal()) == [tops, BIRDS]


def test_class_folders_that_lie_deeper():
    photos("songbirds/{bird}/{n}.jpg", range(6))
    photos("others/{bird}_x/{n}.jpg", [6])
    assert offered(refusal())[1] == [*BIRDS[:6], "crow_x"]


@pytest.mark.parametrize("form", ["{bird}/202{pair}", "{bird}/obs_{n}", "{bird}/images", "{bird}/10{pair}CANON"])
def test_batches_within_a_class_are_no_classes(form):
    photos(form + "/{n}.jpg")
    assert column(read()) == BIRDS and "The classes are the folders crow, wren" in said(read())


def test_two_unlabelled_splits_are_no_classes():
    photos("train_features/{n}.jpg", range(6))
    photos("test_features/{n}.jpg", [6, 7])
    assert "photos but no labels" in refusal()
    table("train_features.csv", "id,filepath,site", "{n},train_features/{n}.jpg,S{pair}", range(6))
    table("test_features.csv", "id,filepath,site", "{n},test_features/{n}.jpg,S9", [6, 7])
    table("train_labels.csv", "id,crow,wren", "{n},{j}.0,{k}.0", [5, 4, 3, 2, 1, 0])
    for data in ("d", "d/train_labels.csv", "d/train_features.csv"):
        assert (column(read(data)), column(read(data), "group")[::2]) == (BIRDS[:6], ["S0", "S1", "S2"])


def test_a_label_file_wins_over_camera_folders():
    photos("camera{pair}/{n}.jpg")
    table("notes/survey.csv", "file,species", "{n}.jpg,{bird}")
    assert column(read()) == BIRDS
    table("notes/survey.csv", "file,Art", "{n}.jpg,{bird}")
    assert "survey.csv" in refusal() and offered(refusal())[0][:3] == ["camera0", "camera0", "camera1"]


def test_a_label_file_and_class_folders():
    photos("{bird}/{n}.jpg")
    table("credits.csv", "file,photographer", "{n}.jpg,me")
    table("predictions.csv", "path,label,confidence,unknown,error", "{bird}/{n}.jpg,crow,0.6,False,")
    assert column(read()) == BIRDS and not said(read())
    table("labels.csv", "file,label,specimen", "{n}.jpg,{k},s{k}", range(6))
    assert column(read()) == BIRDS and column(read(), "group")[:2] == ["s0", "s1"]
    assert "2 photos, such as crow/6.jpg, are not listed" in said(read())
    write("labels.csv", "file,label\n0.jpg,crow\n1.jpg,wren\n2.jpg,wren\n")
    assert "2.jpg lies in 'crow', but labels.csv says 'wren'" in refusal() and offered(refusal()) == [BIRDS]


@pytest.mark.parametrize(
    ("place", "name", "header", "form"),
    [
        ("{0}", "{0}/_classes.csv", "filename, crow, wren", "{n}.jpg, {j}, {k}"),
        ("{0}", "{0}/metadata.csv", "file_name,label", "{n}.jpg,{bird}"),
        ("x/{0}", "x/{0}/metadata.jsonl", "", '{{"file_name": "{n}.jpg", "label": "{bird}"}}'),
        ("jpg", "{0}_list.txt", "", "jpg/{n}.jpg {bird}"),
        ("my photos", "meta/{0}.txt", "", "my photos/{n}.jpg {bird}"),
        ("images/{{bird}}", "meta/{0}.txt", "", "{bird}/{n}"),
    ],
)
def test_one_label_file_for_each_split(place, name, header, form):
    write("README.txt", "version 2\n")
    for split, numbers in {"train": range(4), "val": [4, 5], "test": [6, 7]}.items():
        photos(place.format(split) + "/{n}.jpg", numbers)
        table(name.format(split), header, form, numbers)
    assert (column(read()), column(read(), "split")) == (BIRDS, ["train"] * 4 + ["valid"] * 2 + ["test"] * 2)
    assert not read().problems
    if "{bird}/" not in form:
        assert re.search("official split beside it.*test.*val.*not used", said(read("d/" + name.format("train"))))


def test_an_official_split_that_is_not_used_is_reported():
    photos("{bird}/{n}.jpg")
    write("splits.mat", "")
    assert "not used: splits.mat" in said(read())


def test_a_table_that_agrees_with_the_folders_need_not_be_read():
    photos("{bird}/{n}.jpg")
    table("noisy.csv", "path,noisy_labels_0,noisy_labels_5", "{bird}/{n}.jpg,{bird},crow")
    table("metadata.csv", "file_name,text", "{bird}/{n}.jpg,caption {n}")
    table("urls.txt", "", "http://127.0.0.1:9/x{n}.jpg")
    write("split.csv", "file,split\n0.jpg,train\n7.jpg,test\n")
    assert column(read()) == BIRDS and column(read(), "split")[::7] == ["train", "test"]
    assert "not used: metadata.csv, noisy.csv" in said(read())


def test_a_file_labels_the_test_photos_beside_class_folders():
    photos("train/{bird}/{n}.jpg", range(6))
    photos("test/{n}.jpg", [6, 7])
    table("test.csv", "file,label", "{n}.jpg,{bird}", [6, 7])
    assert (column(read()), column(read(), "split")[5:7]) == (BIRDS, ["train", "test"])


def test_camera_folders_beside_labels_that_cannot_be_used():
    photos("camera{pair}/{n}.jpg")
    for n, bird in enumerate(BIRDS):
        write(f"voc/{n}.xml", f"<annotation><object><name>{bird}</name></object></annotation>")
    assert "Pascal VOC" in refusal()
    table("survey.csv", "file,species", "IMG_{n}.jpg,{bird}")
    assert "survey.csv names 8 photos, and 8 of them were not found" in refusal()


def test_stanford_dogs():
    photos("Images/{bird}/{n}.jpg")
    for split, numbers in {"train": range(7), "test": [7]}.items():
        savemat(f"d/{split}_list.mat", {"file_list": np.array([f"{BIRDS[n]}/{n}.jpg" for n in numbers], object)})
    assert (column(read()), column(read(), "split")) == (BIRDS, ["train"] * 7 + ["test"])


def coco(numbers, **fields):
    images = [{"id": n, "file_name": f"{n}.jpg"} | {k: v(n) for k, v in fields.items()} for n in numbers]
    objects = [{"image_id": n, "category_id": n % 2, "bbox": [1, 2, 10.5, 20]} for n in numbers]
    categories = [{"id": k, "name": BIRDS[k], "genus": BIRDS[k].upper()} for k in (1, 0)]
    return {"annotations": objects[::-1], "images": images, "categories": categories}


def test_coco():
    for split, numbers in {"train2017": range(6), "val2017": [6, 7]}.items():
        photos(split + "/{n}.jpg", numbers)
        write(f"annotations/instances_{split}.json", coco(numbers))
    source = read(ranks="genus")
    assert (column(source), column(source, "split")[5:7]) == (BIRDS, ["train", "valid"])
    assert source.table.loc[0, ["x0", "y0", "x1", "y1"]].tolist() == [1, 2, 11.5, 22]
    assert source.ranks == {"genus": {"crow": "CROW", "wren": "WREN"}}


@pytest.mark.parametrize(("location", "groups"), [(lambda n: n // 2, 4), (lambda n: "one", 2)])
def test_camera_traps(location, groups):
    photos("{n}.jpg")
    content = coco(range(8), location=location, seq_id=lambda n: n % 2 if groups == 2 else n)
    content["annotations"].append({"image_id": 7, "category_id": 0})
    write("traps.json", content)
    assert column(read()) == BIRDS[:7] and len(set(column(read(), "group"))) == groups
    assert "1 of 8 photos, such as 7.jpg, show more than one class" in said(read())


def test_label_studio():
    photos("photos/{n}.jpg")
    tasks = [
        {
            "data": {"image": f"/data/upload/3/0a1b2c3{n}-{n}.jpg" if n else "/data/local-files/?d=my%20photos/0.jpg"},
            "annotations": [{"result": [{"type": "choices", "value": {"choices": [bird]}}]}],
        }
        for n, bird in enumerate(BIRDS)
    ]
    write("project.json", tasks)
    assert column(read()) == BIRDS


def test_cvat():
    photos("images/{n}.jpg")
    shape = '<image name="{}.jpg"><box label="{}" xtl="1" ytl="2" xbr="30" ybr="40"/></image>'
    write("a.xml", f"<annotations>{''.join(shape.format(*pair) for pair in enumerate(BIRDS))}</annotations>")
    assert (column(read()), column(read(), "x1")) == (BIRDS, [30] * 8)


@pytest.mark.parametrize(
    ("form", "names"),
    [("{0}/images", {"data.yaml": "names: [crow, wren]"}), ("images/{0}", {"classes.txt": "crow\nwren\n"})],
)
def test_yolo(form, names):
    write(*next(iter(names.items())))
    for n in range(8):
        place = form.format("train" if n < 6 else "val")
        photos(place + "/{n}.jpg", [n])
        write(f"{place.replace('images', 'labels')}/{n}.txt", f"{n % 2} 0.5 0.5 0.5 0.25\n")
    source = read()
    assert (column(source), column(source, "split")[5:7]) == (BIRDS, ["train", "valid"])
    assert source.table.loc[0, ["x0", "y0", "x1", "y1"]].tolist() == [0.25, 0.375, 0.75, 0.625]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", {"images": [{"file_name": "0.jpg"}, {"file_name": "1.jpg"}]}, "looks like COCO.*'id'"),
        ("a.json", {"crow": ["0.jpg", "2.jpg"]}, "not COCO.*CSV of path,label"),
        ("a.json", '[{"a": "0.jpg"}, {"a": "1.jpg"', "damaged JSON"),
        ("a.jsonl", '{"a": "0.jpg"}\n"1.jpg"\n', "line 2 is not a JSON object"),
        ("a.xml", "<a><filename>0.jpg</filename><filename>1.jpg</filename></a>", "Pascal VOC"),
        ("a.parquet", "text", "not parquet"),
        ("a.ods", "", "Save it as xlsx or CSV"),
    ],
)
def test_a_label_file_that_is_not_read_stops_camera_folders(name, content, message):
    photos("camera{pair}/{n}.jpg")
    write(name, content)
    assert re.search(message, refusal()) and re.search(message, refusal(f"d/{name}"))


def png(shade):
    Image.new("L", (8, 8), shade).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def shades(paths):
    return [Image.open(path).getpixel((0, 0)) for path in paths]


@pytest.mark.parametrize(
    "cell", [png, lambda n: {"bytes": png(n), "path": "../same.png"}, lambda n: Image.new("L", (8, 8), n)]
)
def test_embedded_photos(cell):
    frame = pd.DataFrame([{"photo": cell(n), "label": bird} for n, bird in enumerate(BIRDS)])
    found = read(frame).table
    assert (shades(found.path), found.label.tolist()) == (list(range(8)), BIRDS)
    assert photo_table(frame, DataOptions())["__photo__"].tolist() == found.path.tolist()


def test_parquet_shards_with_class_names():
    Path("d/data").mkdir(parents=True)
    about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": BIRDS[:2]}}}})}
    for name, numbers in {"test-00000": [6, 7], "train-00000": [0, 1, 2], "train-00001": [3, 4, 5]}.items():
        rows = [{"image": {"bytes": png(n), "path": None}, "label": n % 2} for n in numbers]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows, metadata=about), f"d/data/{name}-of-00002.parquet")
    found = read().table
    assert shades(found.path) == [6, 7, *range(6)] and found.label.tolist() == BIRDS
    assert found.split.tolist() == ["test"] * 2 + ["train"] * 6


@pytest.mark.parametrize("form", ["{bird}_{n}.jpg", "images/{bird}.{n}.jpg", "{bird} ({n}).jpg"])
def test_labels_in_file_names(form):
    photos(form)
    assert offered(refusal()) == [BIRDS]
    assert column(read(label_pattern=r"/([a-z]+)[^/]+$")) == BIRDS
    for pattern, message in {"(": "no regular expression", "a": "needs brackets", "(zzz)": "fits none"}.items():
        assert message in refusal(label_pattern=pattern)


def test_raw_files_are_named():
    photos("{bird}/{n}.jpg")
    write("owl/1.CR2")
    write("crow/9.nef")
    assert re.search("2 camera raw files.*all of 'owl'", said(read()))
    assert len(list(photo_paths("d", DataOptions()))) == 10


def test_web_addresses():
    table("t.csv", "id,image_url,species", "70{n},http://127.0.0.1:9/{n}/medium.jpg,{bird}")
    assert re.search("web addresses.*column 'id', as in 700.jpg", refusal("d/t.csv"))
    photos("photos/70{n}.jpg")
    assert column(read("d/t.csv")) == BIRDS


@pytest.mark.parametrize("form", ["{n}.jpg,{bird}", "{n},{bird}"])
def test_photos_that_are_elsewhere(form):
    photos("images/{n}.jpg")
    table("labels/t.csv", "name,label", form)
    root = re.search("--root '(.*?)'", refusal("d/labels/t.csv"))[1]
    assert column(read("d/labels/t.csv", root=root)) == BIRDS


def test_photos_under_other_names():
    photos("bird_{n}.png")
    table("t.csv", "file,label", "bird_{n}.jpg,{bird}")
    assert re.search("8 of them were not found, such as .*bird_0.jpg. The nearest .*bird_0.png", refusal("d/t.csv"))
    table("t.csv", "file,stored,label", "IMG_{n}.jpg,bird_{n},{bird}")
    assert "--path-col 'stored'" in refusal("d/t.csv") and column(read("d/t.csv", path_col="stored")) == BIRDS


def test_no_message_runs_past_a_screen():
    photos("{n}.jpg")
    wide = pd.DataFrame({f"{'long' * 99}{c}": ["x" * 9999] * 8 for c in range(200)})
    assert "--label-col" in refusal(wide.assign(path=[f"d/{n}.jpg" for n in range(8)]))
    assert "not found" in refusal(pd.DataFrame({"image": ["x" * 500_000] * 2, "label": BIRDS[:2]}))


@pytest.mark.parametrize(("header", "option"), [("species,class", "species"), ("Art,Ort", "Art")])
def test_flags_are_not_labels_beside_text(header, option):
    photos("{n}.jpg")
    table("t.csv", f"path,{header},male,female", "{n}.jpg,{bird},Aves,{k},{j}")
    assert "--label-col" in refusal()
    assert column(read(label_col=option)) == BIRDS
    assert column(read(label_col="male,female"))[:2] == ["female", "male"]


def test_slips_and_placeholders_are_reported():
    labels = ["sparrow"] * 9 + ["sparow", "psarrow", "?"] + ["737-300"] * 9 + ["737-400", "swallow"]
    write("1.jpg")
    found = said(read(pd.DataFrame({"path": "d/1.jpg", "label": labels})))
    assert re.findall(r": '(\S+)'.*did you mean (\S+)", found) == [
        ("sparow", "'sparrow',"),
        ("psarrow", "'sparrow',"),
        ("?", "no"),
    ]


@pytest.mark.parametrize("name", ["observationID", "Specimen No.", "seq_id", "individual"])
def test_a_column_that_names_the_subject_groups_its_rows(name):
    photos("{n}.jpg")
    table("t.csv", f"path,Art,{name}", "{n}.jpg,{bird},x{pair}")
    assert column(read(), "group") == [f"x{n // 2}" for n in range(8)] and column(read()) == BIRDS
    assert f"same {name!r} form a group" in said(read())
    assert len(set(column(read(group_col="path"), "group"))) == 8


def test_links_lead_neither_above_the_data_nor_in_circles():
    photos("{bird}/{n}.jpg", range(7))
    Path("stranger.jpg").touch()
    Path("d/crow/up").symlink_to(Path.cwd())
    Path("d/crow/next").symlink_to("../wren")
    outside = [Path.cwd().parent / f"outside{n}" for n in range(30)]
    for place in outside:
        place.mkdir()
        for other in outside:
            (place / other.name).symlink_to(other)
    (outside[29] / "7.jpg").write_text("7")
    Path("d/wren/more").symlink_to(outside[0])
    assert column(read()) == BIRDS


def test_deep_nesting():
    photos("{bird}/{n}.jpg", range(7))
    chain = [Path("d/wren", *"x" * depth) for depth in range(1, 1101)]
    for place in chain:
        place.mkdir()
    (photo := chain[-1] / "7.jpg").write_text("7")
    try:
        assert column(read()) == BIRDS
    finally:  # too deep for shutil.rmtree
        photo.unlink()
        for place in reversed(chain):
            place.rmdir()
