"""Reading a folder: by a benchmark's layout, its label files or its class folders. Where they differ, it asks."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from fgvc_fast.data import unused
from fgvc_fast.data.folders import entries, is_raw, list_files
from fgvc_fast.data.label_files import LabelFile, candidates, choose, file_splits, open_files, read_set, together
from fgvc_fast.data.readers.archive import is_archive, unpacked
from fgvc_fast.data.readers.benchmarks import read_layout
from fgvc_fast.data.readers.class_folders import ClassFolders
from fgvc_fast.data.readers.file_names import labels_by_pattern, suggest_pattern
from fgvc_fast.data.readers.formats import is_table
from fgvc_fast.data.readers.yolo import read_yolo
from fgvc_fast.data.reading import Source
from fgvc_fast.data.rows import look_up, make_table, some
from fgvc_fast.data.tables import Table
from fgvc_fast.errors import InputError
from fgvc_fast.options import DataOptions, flag

TABLE_OPTIONS = ("path_col", "label_col", "split_col", "group_col", "box_cols", "root", "sheet", "ranks")


class NoTableError(InputError):
    """An option for tables was given with a folder that has none."""


def read_folder(folder: Path, options: DataOptions) -> Source:
    """The labelled photos of a folder, and a problem for whatever in it looks like data and is not used."""
    given = [name for name in TABLE_OPTIONS if getattr(options, name) is not None]
    if not given and options.label_pattern is None:
        inner = entries(folder)
        wrapped = [Path(inner[0])] if len(inner) == 1 and inner[0].is_dir() else []
        if source := next(filter(None, map(read_layout, [folder, *wrapped])), None):
            return replace(source, name=folder.name, folder=folder)
    photos, others = list_files(folder)
    skipped = unused.unreadable_names(folder, photos)
    raws = [path for path in photos if is_raw(path)]
    photos = [path for path in photos if not is_raw(path) and unused.is_text(path)]
    archives = [Path(path) for path in others if is_archive(path)]
    if not photos and len(archives) == len(others) == 1:
        source = read_folder(unpacked(archives[0]), options)
        return replace(source, files=[*archives, *source.files], notes=[f"Read {archives[0].name}.", *source.notes])

    folders, files = ClassFolders(folder, photos), candidates(photos, others, options)
    opened = open_files(folder, files, photos, options) if given or options.label_pattern is None else []
    opened = [file for file in opened if not file.is_output] or ([] if folders.classes[1:] and not given else opened)
    labelled = [file for file in opened if not file.is_list]
    if not given and folders.classes[1:]:
        labelled = _rivals(labelled, set(folders.classes))
    if labelled:
        source = _by_label_files(folder, labelled, folders, asked=bool(given))
    elif given:
        _refuse_tables(folder, files, options)
        raise NoTableError(f"{flag(given[0])} ({given[0]}=) is for a table, and {folder} is a folder without one.")
    elif options.label_pattern is not None and photos:
        labels = labels_by_pattern(photos, options.label_pattern, folder)
        source = Source("", None, make_table(photos, labels, split=folders.table.split))
    elif (yolo := read_yolo(folder, photos, others)) and (len(yolo.labels) > 1 or not folders.classes[1:]):
        source = _reconciled(folder, yolo, folders, guessed=False)
    else:
        sidecars = unused.sidecars(folder, folders, others)
        source = _by_class_folders(folder, folders, raws, archives, files, options)
        source.problems += sidecars
        _label_held_out(source, [file for file in opened if file.split in ("valid", "test")])

    _take_splits(source, folders, [file for file in opened if file.is_list])
    source.problems += unused.label_files(_unread(folder, files, opened, source))
    source.problems += unused.photos(folder, photos, source) + unused.raw_files(folder, raws, photos) + skipped
    return replace(source, name=folder.name, folder=folder)


def _rivals(labelled: list[LabelFile], classes: set[str]) -> list[LabelFile]:
    """The label files that could stand against class folders."""
    # One that could not be read does not, if a column of its labels names those folders.
    labelled = [f for f in labelled if not any(2 * len(v & classes) > len(v) for v in f.could_be_labels)]
    labels = [label for file in labelled if file.source for label in file.source.table.label]
    are_captions = all(file.source for file in labelled) and len(set(labels)) == len(labels)
    return [] if are_captions or all(file.split in ("valid", "test") for file in labelled) else labelled


def _label_held_out(source: Source, files: list[LabelFile]) -> None:
    """Beside training photos in class folders, a file may label the valid or test photos."""
    for file in files:
        if file.source and file.source.labels & source.labels:
            table, known = source.table, file.source.table
            labels = look_up(table.path, known, "label")
            if (new := (table.label == "") & (labels != "")).any():
                source.table = table.assign(
                    label=table.label.mask(new, labels), split=table.split.mask(new, file.split)
                )
                source.files.append(file.path)


def _by_label_files(folder: Path, labelled: list[LabelFile], folders: ClassFolders, *, asked: bool) -> Source:
    try:
        chosen = choose(folder, labelled)
        source = read_set(chosen)
    except InputError as error:
        if asked or not folders.classes[1:]:
            raise
        raise InputError(f"{error}\nOr, to leave the label files aside:{folders.reading()}") from error
    source.notes.insert(0, f"The labels are those of {some(file.path.relative_to(folder) for file in chosen)}.")
    return source if asked else _reconciled(folder, source, folders, guessed=any(file.guessed for file in chosen))


def _reconciled(folder: Path, source: Source, folders: ClassFolders, *, guessed: bool) -> Source:
    """What label files say, checked against class folders, if there are any."""
    by_folder = folders.table[folders.table.label != ""]
    table = source.table
    pairs = table[table.label != ""].merge(by_folder, on="path", suffixes=("", "_folder"))
    if not folders.classes[1:] or (folders.doubt() and not source.labels & set(folders.classes)):
        return source
    kinds = pairs.drop_duplicates(["label", "label_folder"])
    if len(kinds) and kinds.label.is_unique and kinds.label_folder.is_unique and set(kinds.label) == source.labels:
        rest = by_folder[~by_folder.path.isin(table.path)]
        if kinds.label.str.isdecimal().all():  # the folders name what the file numbers
            table = table.assign(
                label=table.label.map(dict(zip(kinds.label, kinds.label_folder, strict=True))).fillna("")
            )
        else:
            rest = rest.assign(label=rest.label.replace(dict(zip(kinds.label_folder, kinds.label, strict=True))))
        if len(rest):
            source.problems += unused.photos(folder, rest.path.tolist(), source, fate="take their folder's label")
        return replace(source, table=pd.concat([table, rest], ignore_index=True) if len(rest) else table)
    # Folders that share no name with plain labels are cameras, days or batches.
    if (
        len(source.labels) > 1
        and not guessed
        and not source.labels & set(folders.classes)
        and 2 * len(table) > len(by_folder)
    ):
        return source
    differing = pairs[pairs.label != pairs.label_folder]
    if differing.empty:
        return source
    row, file = differing.iloc[0], source.files[0]
    raise InputError(
        f"{folder} can be read in two ways: {row.path} lies in {row.label_folder!r}, but {file.name} says "
        f"{row.label!r:.60}. Choose one:\n  the labels are {some(sorted(source.labels))}: give {file}"
        + (", with the files of the other splits" if len(source.files) > 1 else "")
        + folders.reading()
    )


def _by_class_folders(
    folder: Path, folders: ClassFolders, raws: list[str], archives: list[Path], files: list[Path], options: DataOptions
) -> Source:
    photos = folders.table.path.tolist()
    if doubt := folders.doubt():
        raise InputError(f"{folder} can be read in more than one way: {doubt}")
    source = Source("", None, folders.table, notes=folders.note())
    if len(folders.classes) < 2:
        if len(raws) > len(photos) or (raws and folders.classes):
            raise InputError(str(unused.raw_files(folder, raws, photos)[0]))
        _refuse_tables(folder, files, options)
        source.notes += filter(None, [suggest_pattern(photos).strip()])
    if photos and not folders.classes:
        raise InputError(
            f"{folder} holds photos but no labels. Put each class's photos in a subfolder, or give a table of labels."
            + suggest_pattern(folders.table.path[folders.table.split != "test"].tolist())
        )
    if not photos:
        packed = f"Give the path of {some(archives)}: one, or several to join them."
        raise InputError(
            f"{folder} holds no photos. {packed if archives else 'Put them in a subfolder for each class.'}"
        )
    return source


def _refuse_tables(folder: Path, files: list[Path], options: DataOptions) -> None:
    """Where no table names the folder's photos, say what is wrong with the one that is there."""
    files = [file for file in files if is_table(file) and file.suffix != ".txt" and file.parent == folder]
    if len(files) == 1:
        Table(files[0], options).read()
    elif files:
        raise InputError(f"{folder} holds the tables {some((file.name for file in files), 10)}. Give the path of one.")


def _take_splits(source: Source, folders: ClassFolders, lists: list[LabelFile]) -> None:
    """Rows without a split take it from lists of photos (`train.txt`, `test.txt`), or else from their folders."""
    table = source.table
    if (table.split != "").any():
        return
    lists = together(lists)[0] if lists else []
    known = read_set(lists).table if lists else folders.table
    if lists and known.split.nunique() > 1:
        source.notes.append(f"The split is that of {some(file.path.name for file in lists)}.")
        source.files += [file.path for file in lists]
    else:
        known = folders.table
    splits = look_up(table.path, known, "split")
    if splits[(splits != "") & (table.label != "")].nunique() > 1:
        source.table = table.assign(split=splits)


def _unread(folder: Path, files: list[Path], opened: list[LabelFile], source: Source) -> list[Path]:
    """The files that hold labels or are named for a split, and were not used."""
    named = [file for file, split in file_splits(files, folder).items() if split or "split" in file.stem.lower()]
    lists = [(file.path, file.source.table.path) for file in opened if file.source and file.is_list]
    unlabelled = [path for path, photos in lists if not photos.isin(source.table.path).any()]
    left = {*named, *(file.path for file in opened if not file.is_list)} - {*unlabelled, *source.files}
    return sorted(left)
