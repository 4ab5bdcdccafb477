import io
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import pyguard_kernels as pg
from pyguard_kernels.scanning.preview import MARK
from tests.scanning.masks import save, stripes, with_pixel

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
MARKUP = "<img src=x onerror=\"document.title='run'\"> & {{ 7 * 7 }}"


def marked(png):
    return np.argwhere((np.asarray(Image.open(io.BytesIO(png)).convert("RGB")) == MARK).all(-1))


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs chromium")
def test_the_report_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    mask = stripes([0] * 100 + [1] * 100, (1024, 2048))
    save(tmp_path / f"{MARKUP}.png", with_pixel(mask, (701, 1535), 3))
    (tmp_path / "<b>broken.png").touch()
    (tmp_path / "<b>skipped.txt").touch()
    report = tmp_path / "report.html"
    report.write_text(pg.scan(tmp_path, 3).to_html(), encoding="utf-8")

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        fetched, errors = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(report.as_uri())
        assert [url for url in fetched if not url.startswith("data:")] == [report.as_uri()]
        assert not errors
        assert "1 of 2 files has bad labels" in page.inner_text("h1")
        assert page.locator(".bar").count() == 3 and page.locator(".bar.bad").count() == 1
        assert "never occur (1): 2" in page.inner_text("body")

        for name in (MARKUP, "<b>broken.png", "<b>skipped.txt"):
            assert name in page.inner_text("body")
        assert page.locator("img").count() == 2

        picture = page.locator("figure > img")
        box, spots = picture.bounding_box(), marked(picture.screenshot())
        expected = (701 / 1024 * box["height"], 1535 / 2048 * box["width"])
        assert (np.abs(spots - expected).max(1) < 4).sum() >= 16

        page.set_viewport_size({"width": 360, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_only_the_worst_masks_are_pictured():
    masks = [with_pixel(stripes([0, 1], (4, 40)), np.s_[0, :bad], 7) for bad in range(1, 31)]
    result = pg.scan(masks, 2)
    assert [entry.source for entry in result.bad if entry.picture] == list(range(18, 30))


@pytest.mark.parametrize("shape", [(1, 50, 60), (50, 60, 4), (3, 5000), (2, 2), (4, 3, 50, 60)])
def test_a_lone_offender_shows_in_any_shape(shape):
    (entry,) = pg.scan([with_pixel(stripes([0, 1], shape), (-1,) * len(shape), 7)], 2).bad
    assert len(marked(entry.picture.overview)) >= 9 and len(marked(entry.picture.close_up)) == 1


def test_a_notebook_gets_a_fragment():
    fragment = pg.scan([[0, 1], [5]], 2)._repr_html_()
    assert "sample 1" in fragment and "<html" not in fragment
