"""Small generated slides and images for everyone's tests. Sizes are (width, height)."""

import math

import numpy as np
import tifffile
from PIL import Image

from wsikit.slides import synthetic
from wsikit.slides.synthetic import tissue_pixels


def glass(size):
    return np.full((size[1], size[0], 3), 245, np.uint8)


def tissue_on_glass(size=(1200, 900), box=None, kind="tumor", seed=0, **look):
    """Glass with a rectangle (x, y, width, height) of tissue, by default the middle half."""
    x, y, width, height = box or (size[0] // 4, size[1] // 4, size[0] // 2, size[1] // 2)
    texture = tissue_pixels((256, 256), kind, seed=seed, **look)
    pixels = glass(size)
    repeats = height // 256 + 1, width // 256 + 1, 1
    pixels[y : y + height, x : x + width] = np.tile(texture, repeats)[:height, :width]
    return pixels


def position_pixels(size):
    """Red rises from 0 to 255 across and green down, so a pixel tells where it came from."""
    pixels = np.full((size[1], size[0], 3), 128, np.uint8)
    pixels[..., 0] = ((np.arange(size[0]) + 0.5) * 255 / size[0]).round()
    pixels[..., 1] = ((np.arange(size[1]) + 0.5) * 255 / size[1]).round()[:, None]
    return pixels


def write_svs(path, pixels=None, *, mpp=0.5, downsamples=(1, 4), **options):
    """A tiled JPEG pyramid of these pixels, by default `tissue_on_glass()`. `mpp` may be None."""
    pixels = tissue_on_glass() if pixels is None else pixels
    size = pixels.shape[1::-1]
    paint = synthetic.array_painter(pixels)
    return synthetic.write_slide(path, size, paint, mpp=mpp, downsamples=downsamples, **options)


def write_image(path, pixels=None, *, kind="tumor", size=(150, 150), seed=0, **options):
    """A PNG or JPEG, by its suffix, with no resolution."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = tissue_pixels(size, kind, seed=seed) if pixels is None else pixels
    Image.fromarray(pixels).save(path, **options)
    return path


def write_tiff(path, pixels, *, mpp=0.5, **options):
    """A lossless one-level TIFF. `mpp` may be None or (x, y); `tile=(256, 256)` tiles it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if mpp is not None:
        density = tuple(1e4 / np.broadcast_to(mpp, 2))
        options = {"resolution": density, "resolutionunit": "CENTIMETER"} | options
    tifffile.imwrite(path, pixels, **{"photometric": "rgb", "metadata": None} | options)
    return path


def write_ome_tiff(path, pixels, *, mpp=0.5, unit="µm", downsamples=(1, 4), **options):
    """A lossless OME-TIFF with its pyramid in SubIFDs."""
    metadata = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp}
    metadata |= {"PhysicalSizeXUnit": unit, "PhysicalSizeYUnit": unit}
    options = {"tile": (128, 128), "photometric": "rgb"} | options
    with tifffile.TiffWriter(path, ome=True) as tiff:
        tiff.write(pixels, subifds=len(downsamples) - 1, metadata=metadata, **options)
        for downsample in downsamples[1:]:
            tiff.write(_reduced(pixels, downsample), subfiletype=1, **options)
    return path


def write_ome_zarr(
    path, pixels, *, mpp=0.5, unit="micrometer", downsamples=(1, 4), zarr_format=3, **options
):
    """OME-Zarr 0.5 (Zarr 3) or 0.4 (Zarr 2) with axes c, y, x."""
    import zarr

    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    datasets = []
    for index, downsample in enumerate(downsamples):
        data = np.moveaxis(_reduced(pixels, downsample), 2, 0)
        group.create_array(str(index), data=data, **{"chunks": (1, 256, 256)} | options)
        scale = {"type": "scale", "scale": [1, mpp * downsample, mpp * downsample]}
        datasets.append({"path": str(index), "coordinateTransformations": [scale]})
    space = {"type": "space"} | ({"unit": unit} if unit else {})
    axes = [{"name": "c", "type": "channel"}, {"name": "y"} | space, {"name": "x"} | space]
    image = {"multiscales": [{"axes": axes, "datasets": datasets}]}
    group.attrs.update({"ome": {"version": "0.5"} | image} if zarr_format == 3 else image)
    return path


def write_scn(path, pixels, *, corner=(512, 256), size=(2560, 1536), mpp=0.5):
    """A Leica slide of `size` on which only these pixels, at `corner`, were scanned."""
    height, width = pixels.shape[:2]
    nm = round(mpp * 1000)
    extent = f'sizeX="{width}" sizeY="{height}"'
    description = f"""<?xml version="1.0"?>
    <scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection sizeX="{size[0] * nm}" sizeY="{size[1] * nm}"><barcode>SmFuZQ==</barcode><image>
    <creationDate>2020-01-01T00:00:00Z</creationDate><device model="SCN400" version="1"/>
    <pixels {extent}><dimension {extent} r="0" ifd="0"/></pixels>
    <view sizeX="{width * nm}" sizeY="{height * nm}"
          offsetX="{corner[0] * nm}" offsetY="{corner[1] * nm}"/>
    <scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
    <illuminationSettings><numericalAperture>0.4</numericalAperture>
    <illuminationSource>brightfield</illuminationSource>
    </illuminationSettings></scanSettings></image></collection></scn>"""
    return write_tiff(path, pixels, mpp=mpp, tile=(256, 256), description=description)


def corrupt_tile(path, pixel, level=0):
    """Zero the second half of the stored tile that holds the level's `pixel` (x, y)."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages[level]
        across = math.ceil(page.imagewidth / page.tilewidth)
        index = pixel[1] // page.tilelength * across + pixel[0] // page.tilewidth
        offset, length = page.dataoffsets[index], page.databytecounts[index]
    with path.open("r+b") as file:
        file.seek(offset + length // 2)
        file.write(bytes(length - length // 2))
    return path


def _reduced(pixels, downsample):
    return pixels if downsample == 1 else np.asarray(Image.fromarray(pixels).reduce(downsample))
