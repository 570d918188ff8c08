"""The page of `fgvc app`: its answers, how it is served, and a visit in a real browser."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import fgvc_fast
from fgvc_fast.report.app import Results

pytest.importorskip("gradio")


def test_an_upload_is_one_photo_and_its_text_stays_text(trained, rows, tmp_path):
    model, results = fgvc_fast.load(trained.run_folder, device="cpu"), Results()
    model.classes = [f"<i>{label}" for label in model.classes]
    rows.to_csv(tmp_path / "paths.csv")
    results.add(model, [rows.path[0], str(tmp_path / "paths.csv")])
    results.add(model, [str(shutil.copy(rows.path[1], tmp_path / "<i>"))])
    found, expected, html = pd.concat(results.frames), model.predict(rows.path[:2]), results.html()
    assert found.path.tolist() == [Path(rows.path[0]).name, "paths.csv", "<i>"]
    assert found.label.dropna().tolist() == expected.label.tolist() and "Not read: not an image" in html
    assert "<i>" not in html and f"&lt;i&gt;{expected.label[0][3:]}</b>, {expected.confidence[0]:.0%}" in html
    left, top, width, height = map(float, re.findall(r"([\d.]+)%", re.search(r'style="(left.*?)"', html)[1]))
    box = [1.28 * edge for edge in (left, top, left + width, top + height)]
    assert box == pytest.approx(expected.loc[1, "x0":"y1"].tolist(), abs=0.2)


def test_it_listens_on_loopback_alone_and_is_never_shared(trained, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)  # as in a notebook, where the call returns
    launches = []
    with monkeypatch.context() as patch:
        patch.setattr("gradio.Blocks.launch", lambda page, **settings: launches.append(settings))
        assert fgvc_fast.app(trained.run_folder, device="cpu").analytics_enabled is False
    assert launches[0]["server_name"] == "127.0.0.1" and launches[0]["share"] is False
    page = fgvc_fast.app(trained.run_folder, device="cpu")
    try:
        assert [socket.getsockname()[0] for socket in page.server.servers[0].sockets] == ["127.0.0.1"]
        with pytest.raises(fgvc_fast.InputError, match=f"Port {page.server_port} is taken"):
            fgvc_fast.app(trained.run_folder, port=page.server_port)
    finally:
        page.close()


@pytest.mark.slow
def test_a_visitor_drops_photos_and_downloads_the_table(trained, rows, tmp_path):
    """Needs playwright, and Chromium on the PATH or from `playwright install chromium`."""
    playwright = pytest.importorskip("playwright.sync_api")
    (tmp_path / "note.txt").write_text("no photo")
    files = [*rows.path[::10], str(tmp_path / "note.txt")]
    expected, outside = fgvc_fast.load(trained.run_folder, device="cpu").predict(files[:-1]), []
    command = [sys.executable, "-m", "fgvc_fast", "app", trained.run_folder, "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, playwright.sync_playwright() as driver:
        try:
            address = next(line.split()[-1] for line in server.stderr if line.startswith("The page is at"))
            page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.route(lambda url: not url.startswith(address), lambda r: (outside.append(r.request.url), r.abort()))
            page.goto(address)
            for count, some in ((2, files[:2]), (len(files), files[2:])):
                page.locator("input[type=file]").set_input_files(some)
                page.get_by_text(f"{count} photos.").wait_for()
            page.screenshot(path=tmp_path / "page.png", full_page=True)
            for row in expected.itertuples():
                card = page.locator("figure", has_text=os.path.basename(row.path))
                assert f"{row.label}, {row.confidence:.0%} confident" in card.inner_text()
                assert ("Unknown" in card.inner_text()) == row.unknown
                assert card.locator(".fgvc-box").is_visible() == row.object_found
            with page.expect_download() as download:
                page.get_by_text("Download the table").click()
            table = pd.read_csv(download.value.path())
            page.get_by_text("Start again").click()
            playwright.expect(page.locator("figure")).to_have_count(0)
        finally:
            server.terminate()
    assert table.path.tolist() == [*map(os.path.basename, files)] and outside == []
    assert table.label[:-1].tolist() == expected.label.tolist()
