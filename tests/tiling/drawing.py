"""The text of annotation files, and a picture of the labels that they give."""

from wsikit.slides.geometry import Box
from wsikit.tiling.annotations import label_tiles
from wsikit.tiling.grid import TileSpec, lay_grid

GRID = lay_grid(Box(0, 0, 500, 300), None, TileSpec((100, 100)))


def picture(annotations, **options):
    letters = "".join(
        label[0] if label else "." for label in label_tiles(GRID, annotations, **options)
    )
    return " ".join(letters[start : start + 5] for start in (0, 5, 10))


def square(x, y, width, height=None):
    right, bottom = x + width, y + (height or width)
    return [[x, y], [right, y], [right, bottom], [x, bottom], [x, y]]


def feature(label, /, *rings, **properties):
    properties |= {"classification": {"name": label}} if label else {}
    geometry = {"type": "Polygon", "coordinates": rings}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def asap(*groups):
    def points(ring):
        return "".join(
            f'<Coordinate Order="{n}" X="{x},0" Y="{y}"/>' for n, (x, y) in enumerate(ring)
        )

    body = "".join(
        f'<Annotation Type="Polygon" PartOfGroup="{group}">{points(ring)}</Annotation>'
        for group, ring in groups
    )
    return f"<ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>"


def layer(*regions, facts='Name="Tumor"', vertex="Vertex"):
    def points(ring):
        return "".join(f'<{vertex} X="{x}" Y="{y}"/>' for x, y in ring)

    body = "".join(
        f"<Region {facts}><Vertices>{points(ring)}</Vertices></Region>" for facts, ring in regions
    )
    return f"<Annotation {facts}><Regions>{body}</Regions></Annotation>"


def layers(*contents, mpp=0.5):
    return f'<Annotations MicronsPerPixel="{mpp}">{"".join(contents)}</Annotations>'


def imagescope(*regions, mpp=0.5):
    return layers(layer(*regions), mpp=mpp)


def halo(*regions):
    """Each region is its type, whether it is negative, and its points."""
    stated = [(f'Type="{kind}" NegativeROA="{hole}"', ring) for kind, hole, ring in regions]
    return f"<Annotations>{layer(*stated, vertex='V')}</Annotations>"
