"""CZI and VSI files, written byte by byte, since no library writes JPEG XR CZI or VSI."""

import struct

import imagecodecs

from tests.slides.making import padded, reduced

TILE = 256
# The ends of two pixel formats' GUIDs. Zeiss's own library takes only the second.
_RGB, _BGR = b"\x3d\x77\x76\x8d\xc9\x0d", b"\x3d\x77\x76\x8d\xc9\x0c"


def tiles_of(pixels, factors):
    """The level, column, row and pixels of each tile of a pyramid."""
    for level, factor in enumerate(factors):
        shrunk = reduced(pixels, factor)
        for y in range(0, shrunk.shape[0], TILE):
            for x in range(0, shrunk.shape[1], TILE):
                yield level, x // TILE, y // TILE, shrunk[y : y + TILE, x : x + TILE].copy()


def write_czi(path, scenes, *, mpp=0.5, spoiled=(), missing=()):
    """`scenes` maps a corner to pixels. Tiles are named by level, column and row."""

    def segment(name, body):
        return struct.pack("<16sqq", name, len(body), len(body)) + body

    data = bytearray(544)
    entries = []
    for scene, ((left, top), pixels) in enumerate(scenes.items()):
        for level, col, row, tile in tiles_of(pixels, (1, 2)):
            if (level, col, row) in missing:
                continue
            by, (height, width) = 2**level, tile.shape[:2]
            axes = [
                (b"X", left + col * TILE * by, width * by, 0, width),
                (b"Y", top + row * TILE * by, height * by, 0, height),
                *(
                    (name, index, 1, 0, 1)
                    for name, index in ((b"C", 0), (b"S", scene), (b"M", len(entries)))
                ),
            ]
            entry = struct.pack("<2siqiiB5xi", b"DV", 3, len(data), 0, 4, level, len(axes))
            entries.append(entry + b"".join(struct.pack("<4siifi", *axis) for axis in axes))
            coded = imagecodecs.jpegxr_encode(tile, level=1.0).replace(_RGB, _BGR, 1)
            coded = bytes(len(coded)) if (level, col, row) in spoiled else coded
            head = (struct.pack("<iiq", 0, 0, len(coded)) + entries[-1]).ljust(256, b"\0")
            data += segment(b"ZISRAWSUBBLOCK", head + coded)
    size = [
        max(corner[axis] + pixels.shape[1 - axis] for corner, pixels in scenes.items())
        for axis in (0, 1)
    ]
    xml = (
        f"<ImageDocument><Metadata><Information><Image><SizeX>{size[0]}</SizeX>"
        f"<SizeY>{size[1]}</SizeY><SizeS>{len(scenes)}</SizeS></Image></Information><Scaling><Items>"
        + "".join(f'<Distance Id="{axis}"><Value>{mpp / 1e6}</Value></Distance>' for axis in "XY")
        + "</Items></Scaling></Metadata></ImageDocument>"
    ).encode()
    metadata = len(data)
    data += segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(xml), 0) + xml)
    directory = len(data)
    data += segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    header = struct.pack("<ii8x32xiqqiq", 1, 0, 0, directory, metadata, 0, 0).ljust(512, b"\0")
    data[:544] = segment(b"ZISRAWFILE", header)
    path.write_bytes(data)
    return path


def write_vsi(path, images, *, spoiled=()):
    """`images` maps a name to pixels and their µm/px."""
    fields = []
    for number, (name, (pixels, mpp)) in enumerate(images.items()):
        stack = path.with_name(f"_{path.stem}_") / f"stack{10_000 + number if number else 1}"
        stack.mkdir(parents=True)
        data = bytearray(64) + struct.pack(
            "<4s9I68x", b"ETS", 0x30003, 2, 3, 4, 2, 95, TILE, TILE, 1
        )
        data = (data + b"\xff" * 3).ljust(292, b"\0")
        table = []
        for level, col, row, tile in tiles_of(pixels, (1, 2)):
            coded = imagecodecs.jpeg8_encode(padded(tile, TILE), level=95)
            coded = bytes(len(coded)) if (level, col, row) in spoiled else coded
            table.append(struct.pack("<5IQII", 4, col, row, 0, level, len(data), len(coded), 0))
            data += coded
        data[:44] = struct.pack("<4s3IQ2IQI", b"SIS", 64, 2, 4, 64, 228, 0, len(data), len(table))
        (stack / "frame_t.ets").write_bytes(data + b"".join(table))
        fields += [
            (2002, 5, bytes(4)),
            (2018, 5, bytes(4)),
            (2053, 259, struct.pack("<4i", 0, 0, *pixels.shape[1::-1])),
            (2019, 260, struct.pack("<2d", mpp, mpp)),
            (2030, 8192, name.encode("utf-16-le")),
        ]
    tree = struct.pack("<HHIqII", 24, 21321, 0, 24, len(fields), 0)
    for tag, kind, value in fields:
        tree += struct.pack("<IiII", kind, tag, len(tree) + 16 + len(value), len(value)) + value
    path.write_bytes(b"II*\0" + bytes(4) + tree + bytes(64))
    return path
