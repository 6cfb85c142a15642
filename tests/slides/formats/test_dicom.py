"""A DICOM slide is read whole and in its true colours, however its series stores it."""

import shutil
from functools import partial

import imagecodecs
import numpy as np
import openslide
import pydicom
import pytest
from pydicom import encaps, uid
from scipy import ndimage

from tests import builders
from tests.pipeline.running import run
from tests.slides import dicom_files
from tests.slides.dicom_files import cut_frames, to_ycbcr, write_frames, write_level
from tests.slides.making import dataset, reduced, write_dicom
from wsikit.errors import WsikitError
from wsikit.slides.discovery import find_slides
from wsikit.slides.fingerprint import fingerprint
from wsikit.slides.formats.dicom import series as dicom
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.slides.synthetic import tissue_pixels

SIZE = 600, 512
PIXELS = builders.tissue_on_glass(SIZE, Box(64, 32, 536, 480))
RAW = {
    "syntax": uid.ExplicitVRLittleEndian,
    "encode": np.ndarray.tobytes,
    "PhotometricInterpretation": "RGB",
}
SPLITS = {
    "placed": {"placed": True},
    "full concatenation": {"concatenated": True},
    "sparse concatenation": {"placed": True, "concatenated": True},
    "raw concatenation": {"concatenated": True} | RAW,
    "implicit and placed": RAW | {"placed": True, "syntax": uid.ImplicitVRLittleEndian},
    "off the grid": {"placed": True, "shift": 40},
    "one UID for all": {"placed": True, "SOPInstanceUID": "1.2.3.4"},
}


def whole(path):
    with open_slide(path) as slide:
        return slide.read_box(slide.bounds, slide.size_level0)


def difference(first, second):
    return np.abs(np.asarray(first, float) - second).mean()


@pytest.mark.parametrize("name", SPLITS)
def test_a_level_is_read_from_all_of_its_files(tmp_path, name):
    files = write_level(tmp_path, [PIXELS], parts=3, **SPLITS[name])
    write_level(tmp_path, [reduced(PIXELS, 4)], mpp=2)
    shutil.copy(files[1], tmp_path / "copy.dcm")
    files[0].rename(tmp_path / "renamed.tif")
    files[2].rename(tmp_path / "renamed.ima")
    assert difference(whole(files[1]), PIXELS) < 2.5
    with open_slide(tmp_path) as slide:
        assert (slide.focal_plane, slide.downsamples, slide.notes) == (None, (1, 4), ())


@pytest.mark.parametrize("name", ["placed", "full concatenation", "sparse concatenation"])
@pytest.mark.parametrize("parts", [1, 4])
def test_a_stack_is_put_together_though_no_header_counts_its_planes(tmp_path, name, parts):
    planes = [ndimage.gaussian_filter(PIXELS, (blur, blur, 0)) for blur in (3, 2, 0)]
    write_level(tmp_path, planes, parts=parts, **SPLITS[name])
    assert open_slide(tmp_path).focal_plane == 2
    assert difference(whole(tmp_path), PIXELS) < 2.5


def test_frames_whose_focus_follows_the_tissue_are_one_plane(tmp_path):
    frames = [(x, y, x + y, pixels) for x, y, _, pixels in cut_frames([PIXELS])]
    write_frames(tmp_path / "a.dcm", frames, SIZE, placed=True)
    assert open_slide(tmp_path).focal_plane is None
    assert difference(whole(tmp_path), PIXELS) < 2.5


@pytest.mark.parametrize("name", ["full concatenation", "sparse concatenation"])
@pytest.mark.parametrize("lost", range(3))
def test_a_concatenation_without_one_part_is_refused(tmp_path, name, lost):
    write_level(tmp_path, [PIXELS], parts=3, **SPLITS[name])[lost].unlink()
    with pytest.raises(WsikitError, match="a file of its series is missing"):
        open_slide(tmp_path)


def test_a_lost_part_that_no_header_names_is_found_by_another_level(tiny_model, tmp_path):
    write_level(tmp_path / "in", [PIXELS], parts=2, placed=True)[1].unlink()
    write_level(tmp_path / "in", [reduced(PIXELS, 4)], mpp=2)
    [row] = run(tmp_path / "in", tiny_model, tmp_path / "out")
    assert row.status == "partial"


def test_glass_that_was_not_scanned_is_white(tmp_path):
    pixels = builders.tissue_on_glass(SIZE, Box(0, 0, 256, 256))
    frames = [frame for frame in cut_frames([pixels]) if max(frame[:2]) < 256]
    write_frames(tmp_path / "a.dcm", frames, SIZE, placed=True)
    write_level(tmp_path, [reduced(pixels, 4)], mpp=2)
    assert (whole(tmp_path)[256:] == 255).all()


@pytest.mark.parametrize("name", ["placed", "full concatenation"])
def test_a_part_that_a_coarse_level_lacks_is_made_good_from_a_finer_one(tmp_path, name):
    write_level(tmp_path, [PIXELS])
    write_level(tmp_path, [reduced(PIXELS, 2)], mpp=1, parts=2, **SPLITS[name])[0].unlink()
    with open_slide(tmp_path) as slide:
        assert difference(slide.thumbnail(300), reduced(PIXELS, 2)) < 3
        assert len(slide.notes) == (name == "full concatenation")


def paths_named(*names):
    return [dataset(OpticalPathIdentifier=name) for name in names]


def test_several_optical_paths_are_refused_in_one_file_or_in_two(tmp_path):
    write_level(tmp_path / "one", [PIXELS] * 2, OpticalPathSequence=paths_named("a", "b"))
    for name in "ab":
        path = tmp_path / "two" / f"{name}.dcm"
        write_frames(path, cut_frames([PIXELS]), SIZE, OpticalPathSequence=paths_named(name))
    for folder in "one", "two":
        with pytest.raises(WsikitError, match="2 optical paths"):
            open_slide(tmp_path / folder)


def origin_at(x_mm):
    corner = dataset(XOffsetInSlideCoordinateSystem=x_mm, YOffsetInSlideCoordinateSystem=0)
    return {"TotalPixelMatrixOriginSequence": [corner]}


OTHER_REGIONS = {
    "smaller": ((500, 200), {}),
    "of the same shape": ((300, 256), origin_at(9)),
    "of the same size": (SIZE, origin_at(9)),
    "a finer detail": ((300, 256), {"mpp": 0.25}),
    "a coarser section": ((500, 450), {"mpp": 0.9}),
}


@pytest.mark.parametrize("name", OTHER_REGIONS)
def test_another_region_in_the_series_is_read_beside_the_first(tmp_path, name):
    size, options = OTHER_REGIONS[name]
    pixels = tissue_pixels(size, "stroma", seed=7)
    write_level(tmp_path, [PIXELS], **origin_at(0))
    write_level(tmp_path, [reduced(PIXELS, 4)], mpp=2, **origin_at(0.001), **RAW)
    write_frames(tmp_path / "b.dcm", cut_frames([pixels]), size, **options, **RAW)
    with open_slide(tmp_path) as slide:
        first, second = slide.regions
        assert difference(slide.read_box(first, (150, 128)), reduced(PIXELS, 4)) < 4
        expected = reduced(pixels, 2)
        assert difference(slide.read_box(second, expected.shape[1::-1]), expected) < 4


def test_levels_that_repeat_the_first_spacing_are_levels(tmp_path):
    write_level(tmp_path, [PIXELS])
    write_frames(tmp_path / "b.dcm", cut_frames([reduced(PIXELS, 4)]), (150, 128))
    assert open_slide(tmp_path).downsamples == (1, 4)


def with_wrong_offsets(encoded):
    data = bytearray(encaps.encapsulate(encoded))
    data[8 : 8 + 4 * len(encoded)] = np.arange(len(encoded), dtype="<u4").tobytes()
    return bytes(data)


@pytest.mark.parametrize(
    "encapsulate",
    [
        partial(encaps.encapsulate, has_bot=False),
        partial(encaps.encapsulate, fragments_per_frame=3),
        partial(encaps.encapsulate, fragments_per_frame=2, has_bot=False),
        with_wrong_offsets,
    ],
)
def test_frames_are_found_in_fragments_and_without_a_sound_table(tmp_path, encapsulate):
    write_level(tmp_path, [PIXELS], encapsulate=encapsulate)
    assert difference(whole(tmp_path), PIXELS) < 2.5


def test_more_frames_than_the_level_has_places_are_refused(tmp_path):
    write_level(tmp_path, [PIXELS], TotalPixelMatrixColumns=500)
    with pytest.raises(WsikitError, match="holds 20 frames where its header calls for 16"):
        open_slide(tmp_path)


J2K, JPEG, PLAIN = uid.JPEG2000Lossless, uid.JPEGBaseline8Bit, uid.ExplicitVRLittleEndian
CODINGS = {
    "jpeg": (JPEG, dicom_files.jpeg),
    "jpeg of rgb": (JPEG, partial(dicom_files.jpeg, outcolorspace="RGB")),
    "unmarked jpeg": (JPEG, lambda rgb: dicom_files.unmarked_jpeg(to_ycbcr(rgb))),
    "unmarked jpeg of rgb": (JPEG, dicom_files.unmarked_jpeg),
    "transformed j2k": (J2K, partial(dicom_files.jpeg_2000, transform=True)),
    "j2k of rgb": (J2K, partial(dicom_files.jpeg_2000, transform=False)),
    "j2k of ycbcr": (J2K, lambda rgb: dicom_files.jpeg_2000(to_ycbcr(rgb), transform=False)),
    "jpeg-ls": (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    "raw": (PLAIN, np.ndarray.tobytes),
    "raw ycbcr": (PLAIN, lambda rgb: to_ycbcr(rgb).tobytes()),
}


@pytest.mark.parametrize("tag", ["RGB", "YBR_ICT", "YBR_RCT", "YBR_FULL", "YBR_FULL_422"])
@pytest.mark.parametrize("name", CODINGS)
def test_colours_follow_the_frames_whatever_the_tag_says(tmp_path, name, tag):
    syntax, encode = CODINGS[name]
    write_level(tmp_path, [PIXELS], syntax=syntax, encode=encode, PhotometricInterpretation=tag)
    assert difference(whole(tmp_path), PIXELS) < 2.5


@pytest.mark.parametrize("description", ["Aperio", ""])
@pytest.mark.parametrize("compression", [33003, 33004, 33005, 34712])
@pytest.mark.parametrize("name", [name for name in CODINGS if "j2k" in name])
def test_the_tiff_that_such_frames_came_from_has_the_same_colours(
    tmp_path, name, compression, description
):
    encode = CODINGS[name][1]
    tiles = (encode(np.ascontiguousarray(frame[3])) for frame in cut_frames([PIXELS[:256, :256]]))
    layout = {"shape": (256, 256, 3), "dtype": "u1", "tile": (128, 128)}
    path = tmp_path / "a.tif"
    builders.write_tiff(path, tiles, compression=compression, description=description, **layout)
    assert difference(whole(path), PIXELS[:256, :256]) < 2.5


@pytest.mark.parametrize(
    ("stains", "name", "tag"),
    [
        pytest.param([(0, 150, 50), (245, 245, 245)], "j2k of ycbcr", "YBR_FULL", id="green"),
        pytest.param([(90, 130, 210), (220, 188, 210)], "raw", "RGB", id="blue and red"),
    ],
)
def test_a_special_stain_does_not_overrule_a_true_tag(tmp_path, stains, name, tag):
    lightness = PIXELS[64:448, 64:576, 1:2] / 255
    pixels = ((1 - lightness) * stains[0] + lightness * stains[1]).astype(np.uint8)
    syntax, encode = CODINGS[name]
    write_level(tmp_path, [pixels], syntax=syntax, encode=encode, PhotometricInterpretation=tag)
    assert difference(whole(tmp_path), pixels) < 2.5


def test_an_overruled_colour_tag_is_noted(tmp_path):
    write_level(tmp_path, [PIXELS], PhotometricInterpretation="RGB")
    [note] = open_slide(tmp_path).notes
    assert "not as they are tagged" in note


def test_raw_ycbcr_with_halved_colours_is_as_pydicom_reads_it(tmp_path):
    [path] = write_level(tmp_path, [PIXELS], syntax=PLAIN, encode=dicom_files.packed_422)
    assert np.array_equal(whole(path)[:128, :128], pydicom.dcmread(path).pixel_array[0])


@pytest.mark.parametrize("options", [{}, {"placed": True}, RAW], ids=["jpeg", "placed", "raw"])
def test_pixels_are_those_that_openslide_reads(tmp_path, options):
    [path] = write_level(tmp_path, [PIXELS], **options)
    theirs = openslide.OpenSlide(path).read_region((0, 0), 0, SIZE).convert("RGB")
    assert difference(theirs, whole(path)) < 0.1


@pytest.mark.parametrize("options", [{}, RAW], ids=["jpeg", "raw"])
@pytest.mark.parametrize("black", [1, 3, 5, 7])
def test_last_frames_that_are_black_are_read(tmp_path, options, black):
    frames = cut_frames([PIXELS])
    frames[-black:] = [(x, y, z, pixels * 0) for x, y, z, pixels in frames[-black:]]
    path = write_frames(tmp_path / "a.dcm", frames, SIZE, **options)
    pixels = whole(path)
    assert not pixels[384:, 512:].any()
    assert difference(pixels[:256], PIXELS[:256]) < 2.5


def test_a_black_frame_is_damage_where_another_level_shows_tissue(tmp_path):
    frames = cut_frames([PIXELS])
    frames[7] = (*frames[7][:3], frames[7][3] * 0)
    write_frames(tmp_path / "a.dcm", frames, SIZE, **RAW)
    write_level(tmp_path, [reduced(PIXELS, 4)], mpp=2)
    with pytest.raises(WsikitError, match="damaged"):
        whole(tmp_path)


def test_opening_every_series_of_a_folder_reads_each_header_once(tmp_path, monkeypatch):
    count = 100
    for number in range(count):
        write_dicom(tmp_path / f"IM{number}", builders.glass((8, 8)), series=f"1.{number}")
    headers, listings = [], []
    read_until, list_series = dicom.read_until, dicom._list_series

    def read_counted(file, tag):
        headers.append(file)
        return read_until(file, tag)

    def list_counted(folder):
        listings.append(folder)
        return list_series(folder)

    monkeypatch.setattr(dicom, "read_until", read_counted)
    monkeypatch.setattr(dicom, "_list_series", list_counted)
    for path in find_slides(tmp_path):
        open_slide(path).close()
        fingerprint(path)
    assert len(headers) == count
    assert len(listings) < count / 10
    added = write_dicom(tmp_path / "late", builders.glass((4, 4)), series="1.7")
    assert dicom.dicom_series(tmp_path / "IM7") == [tmp_path / "IM7", added]
