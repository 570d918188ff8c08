"""fastai's own loaders, names and tools, and signatures that show every option."""

import inspect
import re
import typing
from dataclasses import fields, replace
from pathlib import Path

import pytest
import torch
from conftest import TINY
from fastai.losses import FocalLossFlat
from fastai.optimizer import SGD
from fastai.vision.all import ImageDataLoaders, Resize, aug_transforms
from helpers import OnEvent, differing, same_model, tiny_learner, tiny_run, weights_of

import fgvc_fast
from fgvc_fast import PRESETS, InputError, fgvc_learner, fine_tune, image_loaders, options, recipes
from fgvc_fast.data.augment import A
from fgvc_fast.training.suiting import suit


@pytest.mark.parametrize("form", ["folder", "frame"])
def test_a_users_own_dataloaders_keep_their_labels_and_split(table, rows, form, capsys):
    shared = {"item_tfms": Resize(64), "batch_tfms": aug_transforms(), "bs": 4, "device": "cpu", "num_workers": 0}
    if form == "folder":
        order = ["snow", "gold", "sky", "ruby"]
        dls = ImageDataLoaders.from_folder(table.parent / "photos", valid="test", vocab=order, **shared)
    else:
        dls = ImageDataLoaders.from_df(rows.assign(is_valid=rows.split == "test"), "/", valid_col="is_valid", **shared)
    learn = fgvc_learner(dls, **{name: value for name, value in TINY.items() if name != "batch_size"})
    assert "Not applied: Resize, Flip, Brightness." in capsys.readouterr().err
    assert list(learn.dls.vocab) == list(dls.vocab) and learn.recipe.batch_size == 4
    for loader, split in zip(learn.dls.loaders, ("train", "test"), strict=True):
        expected = rows[rows.split == split]
        assert {(photo.path, photo.label) for photo in loader.items} == set(
            zip(expected.path, expected.label, strict=True)
        )
    learn.fine_tune(0)
    assert learn.predict(rows.path[0])[0] in dls.vocab and len(dls.one_batch()[0][0, 0]) == 64


def test_bs_valid_pct_wd_and_freeze_epochs(rows, tmp_path):
    steps = []

    def watch(learn):
        learns = any(weight.grad is not None for weight in learn.network.backbone.parameters())
        steps.append((len(learn.y), learn.opt.hypers[-1]["wd"], learns))

    own = {name: value for name, value in TINY.items() if name != "batch_size"}
    cbs = OnEvent("after_backward", watch)
    learn = fine_tune(
        rows.drop(columns="split"),
        out=tmp_path,
        bs=14,
        valid_pct=0.5,
        wd=0.3,
        epochs=1,
        freeze_epochs=2,
        cbs=cbs,
        **own,
    )
    assert learn.dls.valid.n == 28 and steps == [(14, 0.3, False)] * 4 + [(14, 0.3, True)] * 2


def test_loss_func_and_opt_func(table):
    loss, gaps = FocalLossFlat(), []

    def compare(learn):
        before = learn.network.classifier.bias.detach().clone()
        gaps.append((learn.loss_grad - loss(learn.pred, learn.y)).abs().item())
        expected.append(before - learn.opt.hypers[-1]["lr"] * learn.network.classifier.bias.grad)

    expected, learn = [], tiny_learner(table, "plain", loss_func=loss, opt_func=SGD, refit=False)
    learn.fine_tune(1, 0.1, cbs=OnEvent("after_backward", compare))
    assert max(gaps) < 1e-6
    torch.testing.assert_close(learn.network.classifier.bias.detach(), expected[-1])


def test_the_cleaner_lists_files_that_can_be_moved(trained, monkeypatch):
    monkeypatch.setattr("builtins.display", print, raising=False)  # which a notebook provides
    widgets = pytest.importorskip("fastai.vision.widgets")
    cleaner = widgets.ImageClassifierCleaner(trained)
    assert len(cleaner.fns) == 9 and {Path(str(file)).parent.name for file in cleaner.fns} == {"gold"}
    assert cleaner.delete() == [] and cleaner.fns[0].unlink.__self__ == Path(str(cleaner.fns[0]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"augment": aug_transforms()}, "albumentations transforms, not a Flip"),
        ({"backbone": torch.nn.Identity()}, "takes a timm name.*weights="),
        ({"localiser": len}, "instance of fgvc_fast.Localiser"),
        ({"fusion": "concat"}, "--fusion .* no effect except on dmcfn"),
        ({"preset": "dmcfn", "parts": 3}, "--parts .* no effect on dmcfn"),
        ({"preset": "plain", "margin": 2}, "--margin .* no effect with the localiser 'none'"),
        ({"preset": "mmal", "box_hints": True}, "--box-hints .* no effect"),
        ({"backbone": "test_vit", "batch_norm": "shared"}, "--batch-norm .* no effect"),
        ({"replace_classes": True}, "no effect without --start"),
        ({"bs": 4}, "bs= and batch_size= are one option"),
    ],
    ids=lambda case: " ".join(case) if isinstance(case, dict) else "",
)
def test_what_would_be_ignored_or_cannot_work_is_refused(table, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        tiny_run(table, tmp_path, **changes)


def test_loaders_and_a_learner_give_the_model_of_fine_tune(tmp_path):
    table = fgvc_fast.make_demo_data(tmp_path / "large", train=3, test=0, side=800)
    settings = TINY | {"size": 384, "epochs": 0}
    tiny_run(table, tmp_path / "one", preset="paper", **settings)
    fgvc_learner(image_loaders(table, device="cpu"), "paper", **settings).fine_tune(out=tmp_path / "three")
    assert (
        same_model(tmp_path / "one", tmp_path / "three") and fgvc_fast.load(tmp_path / "three").saved.source_side == 768
    )


def test_a_second_learner_leaves_the_first_ones_loaders_alone(table):
    def first_batch(learn):
        learn.dls.train_ds.epoch = 0
        return learn.dls.train.one_batch()[0]

    dls = image_loaders(table, size=64, device="cpu", augment=A.HorizontalFlip())
    first = fgvc_learner(dls, **TINY)
    before, weights = first_batch(first), weights_of(first)
    second = fgvc_learner(dls, "paper", **TINY | {"batch_size": 4, "seed": 1, "size": 64})
    second.fit(1)
    assert len(first_batch(second)) == 4 and torch.equal(first_batch(first), before)
    assert differing(weights, weights_of(first)) == []


def test_without_a_preset_the_recipe_suits_the_device_the_photos_and_the_time():
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    assert suit(gpu, [], 1000, None) == suit(cpu, ["backbone"], 1000, None) == PRESETS["best"]
    assert suit(cpu, ["epochs", "seed"], 1000, None) == suit(cpu, [], 1000, 10_000) == PRESETS["cpu"]
    assert suit(cpu, [], 50, None) == replace(PRESETS["cpu"], epochs=0)
    assert suit(cpu, [], 100_000, 0.1).size < PRESETS["cpu"].size
    assert not any(suit(cpu, [name], 1000, None).tuned_blocks for name in ("parts", "mixup", "augment", "cbs"))


def test_a_run_keeps_the_recipe_that_was_chosen_for_it(table, tmp_path, monkeypatch, capsys):
    for name, backbone in (("cpu", "test_vit"), ("best", "test_resnet")):
        monkeypatch.setitem(PRESETS, name, replace(PRESETS[name], backbone=backbone, size=64))
    first = fine_tune(table, out=tmp_path, pretrained=False, device="cpu")
    assert "Recipe, chosen to suit it: cpu with epochs=0." in capsys.readouterr().err
    monkeypatch.setattr("fgvc_fast.learner.suit", lambda *_: PRESETS["best"])  # as on a GPU
    assert (
        fine_tune(table, out=tmp_path, pretrained=False, device="cpu").recipe
        == first.recipe
        == fgvc_fast.load(tmp_path).recipe
    )


def public_functions():
    things = {name: getattr(fgvc_fast, name) for name in fgvc_fast.__all__}
    own = ["fit", "lr_find", "fine_tune", "save_run", "to_model", "show_results", "export"]
    methods = {f"FgvcLearner.{name}": getattr(fgvc_fast.FgvcLearner, name) for name in own}
    for kind in (fgvc_fast.Model, fgvc_fast.Report):
        methods |= {f"{kind.__name__}.{name}": value for name, value in vars(kind).items() if name[0] != "_"}
    return {name: thing for name, thing in (things | methods).items() if inspect.isfunction(thing)}


@pytest.mark.parametrize("name", public_functions())
def test_help_and_a_type_checker_see_the_same_arguments(name):
    function = public_functions()[name]
    shown, text = inspect.signature(function).parameters, inspect.getdoc(function)
    named = [name for name, parameter in shown.items() if name != "self" and parameter.kind != parameter.VAR_KEYWORD]
    assert "Example:" in text and [name for name in named if not re.search(rf"^    {name}:", text, re.MULTILINE)] == []
    if hint := function.__annotations__.get("options"):
        code = function.__code__
        declared = {
            *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount],
            *typing.get_args(hint)[0].__annotations__,
        }
        assert declared == set(shown)


def test_each_group_of_options_has_the_types_that_its_keywords_declare():
    groups = [
        (getattr(options, f"{kind}Options"), getattr(options, f"{kind}Keywords"))
        for kind in ("Data", "Compute", "Run", "Start")
    ]
    for group, keywords in [*groups, (recipes.Recipe, recipes.RecipeKeywords)]:
        for spec in (spec for spec in fields(group) if spec.name != "localiser"):
            declared = keywords.__annotations__[spec.name]
            assert {*(typing.get_args(spec.type) or [spec.type])} <= {*(typing.get_args(declared) or [declared])}
