"""The page in Chromium, with real clicks. What it shows is read from screenshots."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

import wsikit
from tests.browsers import serving, wait_for, wait_until_drawn
from tests.builders import write_tiff
from tests.drawn_nuclei import draw_nuclei
from tests.viewing.web.archive import HOSTILE, TUMOUR_BOX
from wsikit.pipeline.folder.state import Folder
from wsikit.results.units import format_area


def find(browser, selector):
    return browser.find_element("css selector", selector)


def click(browser, text):
    browser.find_element("xpath", f"//*[self::a or self::button][text()='{text}']").click()


def listed(browser):
    return [link.text for link in browser.find_elements("css selector", "#rows a")]


def open_list(browser, url):
    browser.get(url)
    wait_for(browser, lambda: listed(browser))


def pixels(browser):
    wait_until_drawn(browser)
    picture = Image.open(io.BytesIO(find(browser, "#map").screenshot_as_png))
    return np.asarray(picture.convert("RGB")).astype(int)


def assert_the_map_lies_on_the_tumour(browser):
    with_map = pixels(browser)
    find(browser, "#is-shown").click()
    plain = pixels(browser)
    is_mapped = np.abs(with_map - plain).max(axis=2) > 4
    is_tissue = np.ptp(plain, axis=2) > 8
    assert (is_mapped & is_tissue).sum() / (is_mapped | is_tissue).sum() > 0.9

    scale = find(browser, "#scale")
    um_per_pixel = float(scale.text.removesuffix(" µm")) / scale.rect["width"]
    width_um = np.count_nonzero(is_tissue.mean(axis=0) > 0.3) * um_per_pixel
    assert width_um == pytest.approx(TUMOUR_BOX[2] * 0.5, rel=0.03)


def test_the_list_sorts_and_filters_and_names_stay_text(browser, viewer):
    open_list(browser, viewer.url)
    assert listed(browser) == [f"{HOSTILE}.svs", "jones.svs", "smith.scn"]
    click(browser, "Area of tumor")
    click(browser, "Area of tumor")
    assert listed(browser) == ["smith.scn", f"{HOSTILE}.svs", "jones.svs"]
    find(browser, "#search").send_keys("FAILED")
    assert listed(browser) == ["jones.svs"]
    click(browser, "jones.svs")
    wait_for(browser, lambda: "jones.svs" in find(browser, "#answer").text)
    assert not find(browser, "#accept").is_displayed()


def test_a_slide_shows_its_map_figures_and_scale_and_zooms_to_its_own_pixels(browser, viewer, out):
    open_list(browser, viewer.url)
    click(browser, "smith.scn")
    wait_until_drawn(browser)
    area = format_area(wsikit.open_result(out / "smith.zarr").areas["tumor"], "mm2")
    assert f"tumor {area}" in find(browser, "#key").text
    Select(find(browser, "#map-choice")).select_by_visible_text("tumor probability")
    faint = pixels(browser)
    find(browser, "#opacity").send_keys(Keys.END)
    assert np.abs(pixels(browser) - faint).max() > 50
    Select(find(browser, "#map-choice")).select_by_visible_text("All classes")
    assert_the_map_lies_on_the_tumour(browser)
    find(browser, ".leaflet-control-zoom-in").click()
    wait_for(browser, lambda: browser.find_elements("css selector", "img[src*='/tiles/0/']"))


def test_a_review_reaches_the_summary_and_stays_with_its_slide(browser, viewer, out):
    open_list(browser, viewer.url)
    click(browser, "smith.scn")
    wait_until_drawn(browser)
    find(browser, "#reviewer").send_keys("Ann")
    find(browser, "#comment").send_keys(HOSTILE)
    click(browser, "Previous")
    wait_for(browser, lambda: find(browser, "#name").text == "jones.svs")
    assert find(browser, "#comment").get_property("value") == ""
    click(browser, "Next")
    wait_until_drawn(browser)
    click(browser, "Reject")
    wait_for(browser, lambda: find(browser, "#review-state").text == "rejected")

    summary = pd.read_csv(out / "summary.csv").dropna(subset="review")
    reviews = summary[["slide", "review", "review_comment", "reviewer"]].to_numpy().tolist()
    assert reviews == [["smith.scn", "rejected", HOSTILE, "Ann"]]
    browser.refresh()
    wait_for(browser, lambda: HOSTILE in find(browser, "#reviews").text)
    click(browser, "All slides")
    Select(find(browser, "#review-filter")).select_by_visible_text("Rejected")
    assert listed(browser) == ["smith.scn"]


def test_a_review_that_was_not_saved_says_so_and_keeps_its_comment(browser, out):
    with serving(out / "smith.zarr") as viewer:
        browser.get(viewer.url)
        wait_until_drawn(browser)
    find(browser, "#comment").send_keys("A long thought")
    click(browser, "Accept")
    wait_for(browser, lambda: "was not saved" in find(browser, "#fault").text)
    assert find(browser, "#comment").get_property("value") == "A long thought"
    assert find(browser, "#review-state").text == "none yet"


def test_an_export_opens_from_disk_wherever_it_is_put(browser, archive, tmp_path):
    wsikit.export(archive, tmp_path / "site", "web")
    key = pd.read_csv(tmp_path / "site.key.csv", index_col="name")
    received = shutil.move(tmp_path / "site", tmp_path / "from a colleague #2")
    open_list(browser, (received / "index.html").as_uri())
    click(browser, key.code["smith.scn"])
    assert_the_map_lies_on_the_tumour(browser)
    assert not find(browser, "#accept").is_displayed()
    assert not find(browser, "#fault").is_displayed()


def test_nuclei_are_a_density_far_out_and_outlines_close_in(browser, tmp_path):
    drawn = draw_nuclei((640, 448), lambda x, y, rng: 3 * (x > 320))
    slide = write_tiff(tmp_path / "ki67.tif", drawn.pixels, tile=(256, 256))
    wsikit.find_nuclei(slide, tmp_path / "out", workers=0, device="cpu")
    wsikit.export(tmp_path / "out", tmp_path / "site", "web")
    browser.get((tmp_path / "site/index.html").as_uri())
    outlined = pixels(browser)
    assert not find(browser, "#ramp").is_displayed()
    colours = wsikit.open_result(tmp_path / "out/ki67.zarr").nuclei.grade_colours
    middle = outlined.shape[1] / 2
    for grade, side in ((0, -1), (3, 1)):
        _, cols = np.nonzero(np.abs(outlined - colours[grade]).max(axis=2) < 25)
        assert len(cols) > 200
        assert np.sign(np.median(cols) - middle) == side

    zoom_out = find(browser, ".leaflet-control-zoom-out")
    ActionChains(browser).key_down(Keys.SHIFT).click(zoom_out).key_up(Keys.SHIFT).perform()
    wait_for(browser, lambda: find(browser, "#ramp").is_displayed())
    dense = pixels(browser)
    find(browser, "#is-shown").click()
    assert np.count_nonzero(np.abs(dense - pixels(browser)).max(axis=2) > 20) > 0.8 * 160 * 112


def test_a_long_list_is_sorted_whole_and_shown_a_page_at_a_time(browser, out):
    folder = Folder(out)
    failed = folder.current_entries()["jones"]
    folder.record(failed.changed(name=str(n), slide=f"{n}.svs") for n in range(150))
    with serving(out) as viewer:
        open_list(browser, viewer.url)
        click(browser, "Slide")
        assert "Rows 1 to 100 of 153" in find(browser, "#count").text
        click(browser, "Later rows")
        assert find(browser, "#rows a").text == "99.svs"
