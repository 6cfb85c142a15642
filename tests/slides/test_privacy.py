"""A slide's label and properties stay in it, and it cannot have anything else read or run."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from tests import builders
from tests.slides.making import edit_json, write_dicom, write_ome_xml
from wsikit import open_result
from wsikit.errors import WsikitError
from wsikit.slides.opening import open_slide

NAME = "Zebedee"
PIXELS = builders.tissue_on_glass((256, 256), (0, 0, 256, 200))
# Larger than the scan, of its shape, and in a green that no tissue has.
LABEL = np.full((512, 512, 3), (0, 255, 0), np.uint8)


def write_identified(folder):
    """Each format, with the patient's name and a label image wherever it can keep them."""
    folder.mkdir()
    jpeg = {"compression": "jpeg", "metadata": None}
    with tifffile.TiffWriter(folder / "aperio.svs") as tiff:
        fields = f"Aperio\n|MPP = 0.5|Patient = {NAME}|Filename = {NAME}"
        tiff.write(PIXELS, description=fields, tile=(128, 128), **jpeg)
        tiff.write(PIXELS[::4, ::4], description=fields, **jpeg)
        tiff.write(LABEL, description="Aperio\nlabel 512x512", subfiletype=1, **jpeg)
        tiff.write(LABEL[::4, ::4], subfiletype=9, **jpeg)
    with tifffile.TiffWriter(folder / "a.ome.tif") as tiff:
        tiff.write(LABEL, metadata={"Name": "label image"})
        tiff.write(PIXELS, metadata={"Name": f"macro-metastasis {NAME}", "PhysicalSizeX": 0.5})
    write_dicom(folder / "dicom/a.dcm", LABEL, kind="LABEL", PatientName=NAME)
    write_dicom(folder / "dicom/b.dcm", PIXELS, PatientName=NAME, PatientID=NAME)
    header = builders.write_ome_zarr(folder / "a.zarr", PIXELS) / "zarr.json"
    edit_json(
        header, lambda metadata: metadata["attributes"]["ome"]["multiscales"][0].update(name=NAME)
    )
    exif = Image.Exif()
    text = PngImagePlugin.PngInfo()
    exif[270] = exif[315] = NAME
    text.add_text("Title", NAME)
    builders.write_image(folder / "a.jpg", PIXELS, exif=exif, comment=NAME)
    builders.write_image(folder / "a.png", PIXELS, exif=exif, pnginfo=text)
    return folder


def shows_label(pixels):
    red, green, blue = np.moveaxis(np.asarray(pixels)[..., :3], -1, 0)
    return ((green > 220) & (red < 40) & (blue < 40)).any()


def test_no_output_holds_a_name_or_a_label_image(cli, tiny_model, tmp_path):
    folder = write_identified(tmp_path / "in")
    out = tmp_path / "out"
    model = "--model", tiny_model.folder, "--workers", 0
    calls = [
        cli("info", folder),
        cli("tile", folder, "--mpp", 0.5, "--out", out / "tiles", "--workers", 0),
        cli("classify", folder, "--mpp", 0.5, *model, "--out", out / "classes"),
        cli("embed", folder / "aperio.svs", *model, "--out", out / "features"),
        cli("normalize", folder / "a.png", "--out", out / "stain.png"),
        cli("explain", folder / "dicom", *model[:2], "--top", 1, "--out", out / "looks.png"),
        cli("export", out / "features/aperio.zarr", "--out", out / "a.h5"),
        *(
            cli("export", out / "classes/aperio.zarr", "--out", out / name)
            for name in ("a.csv", "a.geojson", "a.tif")
        ),
    ]
    assert [call.status for call in calls] == [0] * len(calls)
    assert not any(NAME in call.out + call.err for call in calls)
    for file in filter(os.path.isfile, out.rglob("*")):
        assert NAME.encode() not in file.read_bytes(), file
        assert file.suffix != ".png" or not shows_label(Image.open(file).convert("RGB")), file
    results = [open_result(store) for store in out.glob("classes/*.zarr")]
    assert [(result.status, result.header.source.size_level0) for result in results] == [
        ("ok", (256, 256))
    ] * 6
    assert not any(shows_label(result.thumbnail[0]) for result in results)


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_no_error_or_warning_quotes_a_damaged_header(tmp_path):
    write_ome_xml(tmp_path / "number.ome.tif", PIXELS, SizeZ=NAME)
    write_ome_xml(tmp_path / "entity.ome.tif", PIXELS, prolog=f'<!DOCTYPE a [<!ENTITY {NAME} "">]>')
    # Some versions of tifffile raise at this description and others only log it, so the file is
    # also cut short, which none can pass over.
    shaped = builders.write_tiff(tmp_path / "shaped.tif", PIXELS, description=f"shape=({NAME})")
    shaped.write_bytes(shaped.read_bytes()[:-1000])
    write_dicom(tmp_path / "dicom/a.dcm", PIXELS, series=NAME)
    header = builders.write_ome_zarr(tmp_path / "a.zarr", PIXELS) / "0/zarr.json"
    edit_json(header, lambda metadata: metadata.update(data_type=NAME))
    # In a process of its own, since pytest catches logs and warnings that a user would see.
    command = [sys.executable, "-m", "wsikit_cli", "info", tmp_path]
    call = subprocess.run(command, capture_output=True, text=True)
    assert NAME not in call.stdout + call.stderr
    assert [line[:7] for line in call.stderr.splitlines()] == ["Error: "] * 4


def test_ome_xml_cannot_bring_in_another_file(tmp_path):
    secret = tmp_path / "secret.txt"
    secret.write_text("0.25")
    builders.write_tiff(tmp_path / "secret.tif", LABEL[:256, :256])
    entity = f'<!DOCTYPE a [<!ENTITY e SYSTEM "{secret.as_uri()}">]>'
    pages = '<TiffData><UUID FileName="../secret.tif">urn:uuid:other</UUID></TiffData>'
    with pytest.raises(WsikitError, match="defines XML entities"):
        open_slide(write_ome_xml(tmp_path / "in/a.tif", PIXELS, prolog=entity, after="&e;"))
    with pytest.raises(WsikitError, match="one of several files"):
        open_slide(write_ome_xml(tmp_path / "in/b.tif", PIXELS, inside=pages))


@pytest.mark.parametrize("form", ["../secret.zarr/0", "..\\secret.zarr\\0", "{}/secret.zarr/0"])
def test_a_zarr_cannot_point_outside_itself(tmp_path, form):
    builders.write_ome_zarr(tmp_path / "secret.zarr", PIXELS)
    header = builders.write_ome_zarr(tmp_path / "a.zarr", PIXELS) / "zarr.json"

    def point(document):
        document["attributes"]["ome"]["multiscales"][0]["datasets"][0]["path"] = form.format(
            tmp_path
        )

    edit_json(header, point)
    with pytest.raises(WsikitError, match="damaged"):
        open_slide(header.parent)


def test_a_pickle_in_any_level_of_a_zarr_is_never_loaded(cli, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "ran",)

    store = builders.write_ome_zarr(tmp_path / "a.zarr", PIXELS, zarr_format=2)
    codecs = {"filters": [{"id": "vlen-utf8"}], "compressor": {"id": "pickle"}}
    edit_json(
        store / "1/.zarray", lambda metadata: metadata.update(dtype="|O", fill_value="", **codecs)
    )
    (store / "1/0.0.0").write_bytes(pickle.dumps(Payload()))
    assert "not safe to run" in cli("info", store).err
    assert not (tmp_path / "ran").exists()
