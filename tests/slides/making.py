"""Files with headers of our own choosing: DICOM, OME-TIFF and OME-Zarr."""

import json

import pydicom
from pydicom import uid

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
