"""DICOM slides as converters write them: levels split over files, and frames in any coding.

Concatenations follow Google's wsi2dcm, which names no source instance, focal plane or optical
path. Placed frames follow Bio-Formats and wsidicom.
"""

import imagecodecs
import numpy as np
import pydicom
from PIL import Image
from pydicom import encaps, uid

from tests.slides.making import dataset, padded, write_dicom

FRAME_PX = 128


def to_ycbcr(pixels):
    return np.asarray(Image.fromarray(pixels).convert("YCbCr"))


def jpeg(pixels, **options):
    return imagecodecs.jpeg8_encode(pixels, level=95, **options)


def unmarked_jpeg(components):
    """Components as they are given, with no marker that names them, as Aperio stores RGB."""
    data = jpeg(components, colorspace="YCbCr", outcolorspace="YCbCr", subsampling="444")
    end_of_jfif = 4 + int.from_bytes(data[4:6])
    return data[:2] + data[end_of_jfif:]


def jpeg_2000(components, *, transform):
    return imagecodecs.jpeg2k_encode(components, codecformat="j2k", mct=transform)


def packed_422(pixels):
    pairs = to_ycbcr(pixels).reshape(-1, 2, 3).astype(float)
    return np.hstack([pairs[..., 0], pairs[..., 1:].mean(1).round()]).astype(np.uint8).tobytes()


def cut_frames(planes, shift=0):
    """Return (x, y, z, pixels) in the standard's order. `shift` moves the frames off the grid."""
    found = []
    for z, plane in enumerate(planes):
        spare = (shift, 0), (shift, 0), (0, 0)
        whole = padded(np.pad(plane, spare, constant_values=245), FRAME_PX)
        for y in range(0, whole.shape[0], FRAME_PX):
            for x in range(0, whole.shape[1], FRAME_PX):
                found.append((x - shift, y - shift, z, whole[y : y + FRAME_PX, x : x + FRAME_PX]))
    return found


def frame_group(x, y, z, optical_path="1"):
    position = dataset(
        ColumnPositionInTotalImagePixelMatrix=x + 1,
        RowPositionInTotalImagePixelMatrix=y + 1,
        ZOffsetInSlideCoordinateSystem=z,
    )
    return dataset(
        PlanePositionSlideSequence=[position],
        OpticalPathIdentificationSequence=[dataset(OpticalPathIdentifier=optical_path)],
    )


def write_frames(
    path,
    frames,
    size,
    *,
    mpp=0.5,
    placed=False,
    syntax=uid.JPEGBaseline8Bit,
    encode=jpeg,
    encapsulate=encaps.encapsulate,
    **tags,
):
    """One file with some of a level's frames."""
    image = pydicom.dcmread(write_dicom(path, np.zeros((FRAME_PX, FRAME_PX, 3), np.uint8)))
    image.TotalPixelMatrixColumns, image.TotalPixelMatrixRows = size
    image.NumberOfFrames = len(frames)
    image.PhotometricInterpretation = "YBR_FULL_422"
    measures = image.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    measures.PixelSpacing = [f"{mpp / 1000:.8f}"] * 2
    if placed:
        image.DimensionOrganizationType = "TILED_SPARSE"
        image.PerFrameFunctionalGroupsSequence = [frame_group(*frame[:3]) for frame in frames]
    image.file_meta.TransferSyntaxUID = syntax
    encoded = [encode(np.ascontiguousarray(frame[3])) for frame in frames]
    image.PixelData = encapsulate(encoded) if syntax.is_compressed else b"".join(encoded)
    image["PixelData"].is_undefined_length = syntax.is_compressed
    image.update(tags)
    image.save_as(path, implicit_vr=syntax.is_implicit_VR)
    return path


def write_level(folder, planes, *, parts=1, concatenated=False, mpp=0.5, shift=0, **options):
    """A level in several files, whose names sort against their order. Returns them in order."""
    frames = cut_frames(planes, shift)
    size = planes[0].shape[1::-1]
    concatenation = uid.generate_uid()
    files = []
    for number, indices in enumerate(np.array_split(np.arange(len(frames)), parts)):
        if concatenated:
            options |= {
                "ConcatenationUID": concatenation,
                "ConcatenationFrameOffsetNumber": int(indices[0]),
                "InConcatenationNumber": number + 1,
                "InConcatenationTotalNumber": parts,
            }
        path = folder / f"{mpp}-{99 - number}.dcm"
        part = [frames[index] for index in indices]
        files.append(write_frames(path, part, size, mpp=mpp, **options))
    return files
