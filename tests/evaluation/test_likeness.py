import numpy as np
import pytest
from PIL import Image

import wsikit
from tests.builders import write_svs
from tests.cohorts.making import write_table
from tests.tiny_models import record_training_data, write_tiny_model
from wsikit.cohorts.audit import audit, load_cohort
from wsikit.cohorts.pictures.looks import looks_of
from wsikit.errors import WsikitError
from wsikit.evaluation.leakage import independence_by_ids, seen_by
from wsikit.models.folder import copy_model
from wsikit.models.loading import load_model
from wsikit.pipeline.tiles import tile
from wsikit.slides.synthetic import tissue_pixels

pytestmark = pytest.mark.usefixtures("no_charts")

CHANGES = {
    "recompressed.jpg": lambda image: image,
    "converted.webp": lambda image: image,
    "smaller.png": lambda image: image.resize((80, 80)),
    "larger.jpg": lambda image: image.resize((200, 200)),
    **{f"{way.name}.jpg": lambda image, way=way: image.transpose(way) for way in Image.Transpose},
}


def picture(seed, kind="tumor"):
    return Image.fromarray(tissue_pixels((128, 128), kind, seed=seed))


def class_folder(root, images):
    (root / "tumor").mkdir(parents=True)
    for name, image in images.items():
        image.save(root / "tumor" / name, quality=60)
    return root


def trained_on(data, folder):
    write_tiny_model(folder, training={"mode": "probe"})
    record_training_data(folder, load_cohort([data]), mpp=0.5)
    return load_model(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A shared copy of a model that has learnt from one picture for each change."""
    root = tmp_path_factory.mktemp("likeness")
    data = class_folder(root / "data", {f"{n}.png": picture(n) for n in range(len(CHANGES))})
    return copy_model(trained_on(data, root / "model"), root / "copy")


def test_changed_copies_are_left_out_with_no_original_beside_them(model, tmp_path):
    copies = {name: change(picture(n)) for n, (name, change) in enumerate(CHANGES.items())}
    new = {f"new-{n}.jpg": picture(100 + n) for n in range(20)}
    data = class_folder(tmp_path / "data", copies | new)
    found = wsikit.evaluate(data, model, tmp_path / "out", mpp=0.5, stain="none")
    assert {sample.path.name for sample in found.predictions.samples} == set(new)


def test_nearly_blank_tiles_do_not_pass_for_the_new_part_of_copies(model, tmp_path):
    data = class_folder(tmp_path / "data", {"a.jpg": picture(0), "b.jpg": picture(0, "glass")})
    metrics = wsikit.evaluate(data, model, tmp_path / "out", mpp=0.5, stain="none").metrics
    assert metrics["held_out"] is False


def test_slides_and_the_tiles_that_were_cut_from_them_know_each_other(tmp_path):
    cut, other = (
        write_svs(tmp_path / f"{seed}.svs", tissue_pixels((512, 384), seed=seed)) for seed in (1, 2)
    )
    one_slide = write_table(tmp_path / "one.csv", "path,label", "1.svs,tumor")
    tile([one_slide], tmp_path / "cut", tile_px=128, format="jpg")
    tiles = tmp_path / "cut/tiles.csv"
    both = write_table(tmp_path / "both.csv", "path,label", f"{cut},tumor", f"{other},tumor")
    regions = write_table(
        tmp_path / "regions.csv",
        "path,label,minx,miny,width,height",
        *(f"{slide.name},tumor,37,51,128,128" for slide in (cut, other)),
    )
    from_tiles = trained_on(tiles, tmp_path / "a")
    from_slide = trained_on(one_slide, tmp_path / "b")
    assert seen_by(from_tiles, load_cohort([both])) == (str(cut),)
    assert seen_by(from_tiles, load_cohort([regions])) == ("1.svs",)
    assert len(seen_by(from_slide, load_cohort([tiles]))) == 12
    assert sorted(np.bincount(audit([both, tiles]).groups)) == [1, 13]


def test_tiles_from_another_tool_are_tied_to_their_slide_by_its_name(tmp_path):
    for seed, folder in enumerate("ab"):
        (tmp_path / folder).mkdir()
        write_svs(tmp_path / folder / "S7.svs", tissue_pixels((256, 256), seed=seed))
    picture(5).save(tmp_path / "t.png")
    tiles = write_table(tmp_path / "t.csv", "path,label,slide", "t.png,tumor,s7")
    slide, namesake = (
        write_table(tmp_path / f"{folder}.csv", "path,label", f"{folder}/S7.svs,tumor")
        for folder in "ab"
    )
    from_tiles = trained_on(tiles, tmp_path / "x")
    from_slide = trained_on(slide, tmp_path / "y")
    assert independence_by_ids([from_tiles], load_cohort([slide])).held_out is None
    assert independence_by_ids([from_slide], load_cohort([tiles])).held_out is None
    assert independence_by_ids([from_slide], load_cohort([namesake])).held_out


def test_a_damaged_record_is_refused(model, tmp_path):
    copy = copy_model(model, tmp_path / "copy")
    (copy.folder / "trained-looks.bin").write_bytes(bytes(17))
    with pytest.raises(WsikitError, match=r"trained-looks\.bin is damaged"):
        seen_by(copy, load_cohort([class_folder(tmp_path / "data", {"a.jpg": picture(0)})]))


def test_a_pictures_look_is_the_one_that_stored_models_hold():
    pixels = (np.arange(1024) ** 3 % 251).astype(np.uint8).reshape(1, 32, 32)
    assert looks_of(pixels).tobytes().hex() == "a6639ec7e59370ec53c64f4d2123f2da"


@pytest.mark.parametrize(
    ("name", "learnt"),
    [
        ("resnet18", "colorectal/stroma"),
        ("vit_b16", "colorectal/tumor"),
        ("vit_b16_oral", "oral/OSCC"),
    ],
)
def test_a_bundled_model_knows_its_own_images_and_no_others(real_data, tmp_path, name, learnt):
    def turned(folder, prefix):
        files = sorted((real_data / folder).iterdir())[:20]
        return {f"{prefix}{n}.jpg": Image.open(file).rotate(90) for n, file in enumerate(files)}

    data = class_folder(tmp_path, turned(learnt, "old") | turned("lymph-node/tumor", "new"))
    names = seen_by(load_model(name), load_cohort([data]))
    assert sorted(names) == sorted(f"tumor/old{n}.jpg" for n in range(20))
