"""Awkward slides and images, as a user of `classify` meets them."""

import json
import shutil

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from tests import builders
from tests.pipeline.running import run, small_slide, summary
from tests.tiny_models import write_tiny_model
from wsikit.models.folder import save_model
from wsikit.slides.synthetic import tissue_pixels

PIXELS = np.hstack([tissue_pixels((128, 256), kind) for kind in ("tumor", "stroma", "tumor")])


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def classified(folder, tiny_model, tmp_path):
    """Classify the folder, and give the rows by file name."""

    def classify(**options):
        rows = run(folder, tiny_model, tmp_path / "out", **options)
        names = sorted(path.name for path in folder.iterdir())
        return dict(zip(names, rows, strict=True))

    return classify


def aperio(path, pixels, fields):
    options = {"tile": (128, 128), "compression": "jpeg", "description": f"Aperio\n|{fields}"}
    return builders.write_tiff(path, pixels, mpp=None, **options)


def top_classes(row):
    result = row.open()
    return [result.classes[index] for index in result.probabilities.argmax(1)]


def test_what_a_model_cannot_take_is_refused_by_its_cause(folder, classified):
    grey = PIXELS[..., 1]
    aperio(folder / "20x.svs", PIXELS, "AppMag = 20")
    aperio(folder / "nan.svs", PIXELS, "MPP = nan")
    builders.write_tiff(folder / "72-dpi.tif", PIXELS, mpp=25400 / 72)
    aperio(folder / "coarse.svs", PIXELS, "MPP = 1.2")
    builders.write_image(folder / "grey.png", grey)
    tifffile.imwrite(folder / "channels.tif", np.stack([grey] * 6))
    builders.write_svs(
        folder / "glowing.svs", np.where(grey[..., None] < 80, (9, 40, 230), 3).astype("u1")
    )
    whole = builders.write_svs(folder / "cut.svs", PIXELS).read_bytes()
    (folder / "cut.svs").write_bytes(whole[: len(whole) // 2])
    (folder / "text.tif").write_text("not an image")
    (folder / "other.i2syntax").write_text("<DataObject>")
    causes = {
        "20x.svs": "mpp",
        "nan.svs": "mpp",
        "72-dpi.tif": "mpp",
        "coarse.svs": "1.2 µm/px, too coarse to work at 0.5 µm/px",
        "grey.png": "a grey image",
        "channels.tif": "a many-channel image",
        "glowing.svs": "a fluorescence",
        "cut.svs": "cut short",
        "text.tif": "not a slide or image",
        "other.i2syntax": "Convert it",
    }
    for name, row in classified().items():
        assert row.status == "failed"
        assert name in row.error
        assert causes[name] in row.error


def test_tiles_cover_the_same_tissue_at_any_resolution_and_in_any_unit(folder, classified):
    def at(across, down):
        size = round(192 / across), round(128 / down)
        return np.asarray(Image.fromarray(PIXELS).resize(size, Image.Resampling.LANCZOS))

    aperio(folder / "comma.svs", at(0.25, 0.25), "AppMag = 20|MPP = 0,25")
    builders.write_ome_tiff(folder / "nm.ome.tif", at(0.46, 0.46), mpp=460, unit="nm")
    builders.write_tiff(folder / "cm.tif", PIXELS)
    builders.write_tiff(folder / "oblong.tif", at(0.25, 0.4), mpp=(0.25, 0.4))
    builders.write_image(folder / "inch.png", PIXELS, dpi=(50_800, 50_800))
    for name, row in classified(stain="none").items():
        boxes_um = row.open().grid.boxes_level0 * (row.header.source.mpp * 2)
        expected = [(x, y, 64, 64) for y in (0, 64) for x in (0, 64, 128)]
        np.testing.assert_allclose(boxes_um, expected, atol=0.01, err_msg=name)
        assert top_classes(row) == ["tumor", "stroma", "tumor"] * 2, name


def test_a_pixel_model_takes_a_photograph_and_refuses_a_whole_slide(folder, tmp_path):
    builders.write_image(folder / "a.png", PIXELS)
    builders.write_svs(folder / "b.svs", PIXELS)
    model = write_tiny_model(tmp_path / "model", scale="pixel")
    photograph, slide = run(folder, model, tmp_path / "out")
    assert (photograph.tiles, slide.status) == (6, "failed")
    assert "is a whole slide" in slide.error


def test_the_last_tile_of_a_long_slide_lies_on_its_tissue(folder, classified):
    stride = 128 * 0.5 / 0.2527
    pixels = builders.tissue_on_glass((10_131, 255), (round(39 * stride), 0, 253, 253), mpp=0.2527)
    builders.write_svs(folder / "a.svs", pixels, mpp=0.2527)
    [row] = classified().values()
    np.testing.assert_allclose(row.open().grid.boxes_level0, [(39 * stride, 0, stride, stride)])


def test_an_image_gives_the_same_result_however_it_was_saved(folder, classified):
    palette = Image.fromarray(PIXELS).quantize(256)
    image = palette.convert("RGB")
    exif = Image.Exif()
    exif[274] = 6
    image.save(folder / "plain.png")
    palette.save(folder / "palette.png")
    image.convert("RGBA").save(folder / "alpha.PNG")
    image.rotate(90, expand=True).save(folder / "turned.png", exif=exif)
    (folder / "deep.png").write_bytes(imagecodecs.png_encode(np.asarray(image, np.uint16) * 257))
    image.convert("CMYK").save(folder / "cmyk.JPG", quality=100)
    image.rotate(90, expand=True).save(folder / "turned.JPG", exif=exif, quality=100, subsampling=0)
    values = {name: row.open().probabilities for name, row in classified(mpp=0.5).items()}
    for name in values:
        tolerance = 0.03 if name.endswith("JPG") else 1e-4
        np.testing.assert_allclose(values[name], values["plain.png"], atol=tolerance, err_msg=name)


def test_borders_pen_and_coverslip_edges_change_neither_tiles_nor_stain(folder, classified):
    clean = builders.tissue_on_glass((1280, 640), (128, 128, 512, 384))
    builders.write_tiff(folder / "clean.tif", clean)
    marked = clean.copy()
    clear = np.dstack([clean, np.full((640, 1280), 255, np.uint8)])
    marked[:, 1200:] = marked[:40] = clear[:, 800:] = 0
    for x, ink in (760, (30, 70, 170)), (900, (30, 130, 80)), (1040, (25, 25, 30)):
        marked[100:560, x : x + 90] = ink
    marked[590:610, :1200] = 110, 112, 108
    builders.write_tiff(folder / "marked.tif", marked)
    builders.write_tiff(folder / "unscanned.tif", clear)
    rows = classified()
    for row in rows.values():
        assert row.tiles == 12
        expected = rows["clean.tif"].open().probabilities
        np.testing.assert_allclose(row.open().probabilities, expected, atol=0.01)
    assert "pen" in rows["marked.tif"].header.flags


def test_pale_fat_full_and_small_images_keep_all_their_tissue(folder, classified):
    builders.write_image(folder / "pale.png", tissue_pixels((384, 256), "stroma", strength=0.2))
    builders.write_image(folder / "fat.png", tissue_pixels((384, 256), "fat"))
    builders.write_image(folder / "full.png", PIXELS)
    builders.write_image(folder / "small.png", size=(100, 90))
    builders.write_image(folder / "sliver.png", size=(100, 30))
    rows = classified(mpp=0.5)
    assert "under half as wide or high" in rows.pop("sliver.png").error
    tiles = {name: row.tiles for name, row in rows.items()}
    assert tiles == {"pale.png": 6, "fat.png": 6, "full.png": 6, "small.png": 1}


def test_a_stain_that_cannot_be_fitted_is_left_alone_and_said_so(folder, classified, tiny_model):
    eosin_only = np.array([[0.216, 0.801, 0.558]] * 2)
    builders.write_svs(folder / "a-good.svs", tissue_pixels((512, 512)))
    builders.write_svs(folder / "eosin.svs", tissue_pixels((512, 512), "stroma", stains=eosin_only))
    builders.write_svs(folder / "flat.svs", np.full((512, 512, 3), (200, 90, 160), np.uint8))
    good, *unfitted = classified().values()
    _, *raw = run(folder, tiny_model, folder.with_name("raw"), stain="none")
    assert good.header.stain.fit
    for row, unnormalised in zip(unfitted, raw, strict=True):
        assert (row.header.stain.fit, row.header.flags[-1]) == (None, "stain not fitted")
        expected = unnormalised.open().probabilities
        np.testing.assert_allclose(row.open().probabilities, expected, atol=1e-6, equal_nan=False)


def test_the_heatmap_and_qupath_line_up_with_scanned_bounds(folder, classified, cli, tmp_path):
    pixels = builders.tissue_on_glass((512, 384), (256, 128, 128, 128))
    builders.write_scn(folder / "a.scn", pixels, corner=(512, 256))
    [row] = classified().values()
    values, box = row.open().heatmap("tumor")
    assert (box, np.argwhere(~np.isnan(values)).tolist()) == ((512, 256, 512, 384), [[1, 2]])
    for name in "a.csv", "a.geojson":
        cli("export", row.result, "--out", tmp_path / name)
    [tile] = summary(tmp_path, "a.csv")
    [feature] = json.loads((tmp_path / "a.geojson").read_text())["features"]
    assert (float(tile["minx"]), float(tile["miny"])) == (768, 384)
    assert feature["geometry"]["coordinates"][0][0] == [256, 128]


def test_a_corrupt_tile_is_counted_and_has_no_probabilities(folder, classified):
    builders.corrupt_tile(small_slide(folder / "a.svs", tile_px=128), (200, 10))
    [row] = classified().values()
    result = row.open()
    assert (row.status, result.label, row.header.unreadable_tiles) == ("partial", None, 1)
    assert result.grid.cells[np.isnan(result.probabilities).all(1)].tolist() == [[0, 1]]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_model_that_returns_no_number_gives_an_error(cli, tiny_model, tmp_path, value):
    weights = tiny_model.network().state_dict()
    weights["head.bias"] = torch.full_like(weights["head.bias"], value)
    model = save_model(tmp_path / "model", tiny_model.card, weights)
    call = cli(
        "classify", small_slide(tmp_path / "a.svs"), "--model", model.folder, "--out", tmp_path
    )
    assert (call.status, "NaN" in call.err) == (1, True)
    assert not list(tmp_path.glob("*.zarr"))


def test_junk_and_earlier_outputs_in_the_folder_are_not_slides(folder, tiny_model, cli):
    small_slide(folder / "a.SVS")
    for name in "._a.SVS", "Thumbs.db":
        (folder / name).write_text("junk")
    cli("tile", folder, "--out", folder / "cut", "--workers", 0)
    for out in "first", "second":
        assert [row.status for row in run(folder, tiny_model, folder / out)] == ["ok"]


def test_a_zarr_chunk_that_was_lost_is_damage_and_one_left_out_as_blank_is_not(folder, classified):
    pixels = np.tile(PIXELS, (2, 2, 1))
    pixels[256:, 512:] = 0
    for name in ("whole.zarr", "lost.zarr", "lost-coarse.zarr"):
        builders.write_ome_zarr(folder / name, pixels)
    assert not (folder / "whole.zarr/0/c/1/1/2").exists()
    (folder / "lost.zarr/0/c/1/0/1").unlink()
    (folder / "lost-coarse.zarr/1/c/1/0/0").unlink()
    rows = classified()
    assert rows["whole.zarr"].status == "ok"
    assert (rows["lost.zarr"].status, rows["lost.zarr"].label) == ("partial", None)
    # With no coarse level to vouch for it, the blank chunk counts as lost. The rest is read.
    coarse, whole = rows["lost-coarse.zarr"].open(), rows["whole.zarr"].open()
    assert coarse.readable.sum() == len(whole.probabilities)
    np.testing.assert_allclose(
        coarse.probabilities[coarse.readable], whole.probabilities, atol=0.05
    )


def test_a_zarr_whose_coarse_levels_were_never_written_is_not_blank_glass(folder, classified):
    pixels = np.tile(PIXELS, (10, 10, 1))
    pixels[512:] = pixels[:, 768:] = 240
    builders.write_ome_zarr(
        folder / "cut.zarr", pixels, downsamples=(1, 2, 3), chunks=(3, 512, 512)
    )
    for level in "12":
        shutil.rmtree(folder / "cut.zarr" / level / "c")
    assert classified()["cut.zarr"].status == "ok"


def test_a_lost_zarr_chunk_is_seen_though_its_middle_is_as_white_as_the_fill(folder, classified):
    pixels = np.tile(PIXELS, (2, 1, 1))
    pixels[96:160, 96:160] = pixels[256:, 256:512] = 255
    for name in ("whole.zarr", "lost.zarr"):
        builders.write_ome_zarr(folder / name, pixels, chunks=(3, 256, 256), fill_value=255)
    assert not (folder / "whole.zarr/0/c/0/1/1").exists()
    (folder / "lost.zarr/0/c/0/0/0").unlink()
    rows = classified()
    assert (rows["whole.zarr"].status, rows["lost.zarr"].status) == ("ok", "partial")


def test_tissue_that_a_coarse_level_smears_over_a_blank_zarr_chunk_is_no_damage(folder, classified):
    pixels = np.tile(PIXELS, (2, 1, 1))
    pixels[64:96, 64:96] = 0
    builders.write_ome_zarr(folder / "sparse.zarr", pixels, downsamples=(1, 64), chunks=(1, 32, 32))
    assert classified()["sparse.zarr"].status == "ok"
