"""Files with headers of our own choosing: DICOM, OME-TIFF and OME-Zarr."""

import json

import imagecodecs
import numpy as np
import pydicom
import tifffile
import zarr
from PIL import Image
from pydicom import encaps, uid

from tests import builders


def dataset(**values):
    made = pydicom.Dataset()
    made.update(values)
    return made


def write_dicom(path, pixels, *, kind="VOLUME", series="1.2.3", deflated=False, **tags):
    """One image of a DICOM slide at 0.5 µm/px, as a single uncompressed frame."""
    height, width = pixels.shape[:2]
    measures = dataset(PixelMeasuresSequence=[dataset(PixelSpacing=[0.0005, 0.0005])])
    image = dataset(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=series,
        ImageType=["ORIGINAL", "PRIMARY", kind, "NONE"],
        DimensionOrganizationType="TILED_FULL",
        TotalPixelMatrixColumns=width,
        TotalPixelMatrixRows=height,
        NumberOfFrames=1,
        SharedFunctionalGroupsSequence=[measures],
    )
    image.set_pixel_data(pixels[None], "RGB", 8)
    image.update({"NumberOfFrames": 1} | tags)
    if deflated:
        image.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save_as(path, enforce_file_format=True)
    return path


def write_dicom_level(path, planes, *, mpp=0.5, tile=128, codec=None, bits=8, placed=False, **tags):
    """A tiled level of one or more focal planes. `placed` gives each frame its own position."""
    height, width = planes[0].shape[:2]
    places = [
        (x, y, z)
        for z in range(len(planes))
        for y in range(0, height, tile)
        for x in range(0, width, tile)
    ][:: -1 if placed else 1]
    frames = np.stack([padded(planes[z][y : y + tile, x : x + tile], tile) for x, y, z in places])
    image = pydicom.dcmread(write_dicom(path, np.zeros((1, 1, 3), np.uint8)))
    image.set_pixel_data(frames, "RGB", bits)
    image.NumberOfFrames = len(frames)
    image.TotalPixelMatrixFocalPlanes = len(planes)
    image.TotalPixelMatrixColumns, image.TotalPixelMatrixRows = width, height
    measures = image.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    measures.PixelSpacing = [f"{mpp / 1000:.8f}"] * 2
    if placed:
        image.DimensionOrganizationType = "TILED_SPARSE"
        positions = [
            dataset(
                ColumnPositionInTotalImagePixelMatrix=x + 1,
                RowPositionInTotalImagePixelMatrix=y + 1,
                ZOffsetInSlideCoordinateSystem=z,
            )
            for x, y, z in places
        ]
        image.PerFrameFunctionalGroupsSequence = [
            dataset(PlanePositionSlideSequence=[position]) for position in positions
        ]
    if codec:
        image.file_meta.TransferSyntaxUID, image.PhotometricInterpretation, encode = {
            "jpeg": (uid.JPEGBaseline8Bit, "YBR_FULL_422", imagecodecs.jpeg8_encode),
            "jpeg2k": (uid.JPEG2000Lossless, "YBR_RCT", imagecodecs.jpeg2k_encode),
        }[codec]
        options = {"level": 95} if codec == "jpeg" else {"codecformat": "j2k"}
        image.PixelData = encaps.encapsulate([encode(frame, **options) for frame in frames])
        image["PixelData"].VR, image["PixelData"].is_undefined_length = "OB", True
    image.update(tags)
    image.save_as(path)
    return path


def write_zarr_image(group, levels, *, axes="yxc", mpps=(0.5,), name="", channels=(), **options):
    """Levels exactly as given, into a group or a new Zarr 2 store. A resolution may be None."""
    if not isinstance(group, zarr.Group):
        group = zarr.open_group(group, mode="w", zarr_format=options.pop("zarr_format", 2))
    datasets = []
    for index, (pixels, mpp) in enumerate(zip(levels, mpps, strict=True)):
        chunks = tuple({"x": 128, "y": 128, "c": pixels.shape[-1]}.get(axis, 1) for axis in axes)
        group.create_array(str(index), data=pixels, **{"chunks": chunks} | options)
        scale = {"type": "scale", "scale": [mpp or 1 if axis in "xy" else 1 for axis in axes]}
        datasets.append({"path": str(index), "coordinateTransformations": [scale]})
    unit = {"unit": "micrometer"} if mpps[0] else {}
    listed = [{"name": axis} | (unit if axis in "xy" else {}) for axis in axes]
    group.attrs["multiscales"] = [{"name": name, "axes": listed, "datasets": datasets}]
    group.attrs["omero"] = {"channels": list(channels)}


def write_pages(path, pages, *, ome=False, **shared):
    """A TIFF of (pixels, options) pairs."""
    with tifffile.TiffWriter(path, ome=ome) as tiff:
        for pixels, options in pages:
            tiff.write(pixels, **{"photometric": "rgb", "metadata": None} | shared | options)


def reduced(pixels, by):
    return np.asarray(Image.fromarray(pixels).reduce(by))


def padded(pixels, to, value=245):
    spare = (0, -pixels.shape[0] % to), (0, -pixels.shape[1] % to), (0, 0)
    return np.pad(pixels, spare, constant_values=value)


def write_ome_xml(path, pixels, *, prolog="", inside="<TiffData/>", after="", **attributes):
    """An OME-TIFF whose XML has these attributes on `Pixels`, and this text in and around it."""
    height, width = pixels.shape[:2]
    usual = {"SizeX": width, "SizeY": height, "SizeC": 3, "SizeZ": 1, "SizeT": 1, "Type": "uint8"}
    usual |= {"DimensionOrder": "XYCZT", "PhysicalSizeX": 0.5}
    stated = " ".join(f'{name}="{value}"' for name, value in (usual | attributes).items())
    description = (
        f'<?xml version="1.0"?>{prolog}'
        '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:own">'
        f'<Image><Pixels {stated}><Channel SamplesPerPixel="3"/>{inside}</Pixels></Image>'
        f"{after}</OME>"
    )
    return builders.write_tiff(path, pixels, mpp=None, description=description)


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
