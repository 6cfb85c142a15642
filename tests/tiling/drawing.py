"""The text of annotation files."""


def square(x, y, width, height=None):
    right, bottom = x + width, y + (height or width)
    return [[x, y], [right, y], [right, bottom], [x, bottom], [x, y]]


def feature(label, *rings, **properties):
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
        f"<Region {own}><Vertices>{points(ring)}</Vertices></Region>" for own, ring in regions
    )
    return f"<Annotation {facts}><Regions>{body}</Regions></Annotation>"


def layers(*each, mpp=0.5):
    return f'<Annotations MicronsPerPixel="{mpp}">{"".join(each)}</Annotations>'


def imagescope(*regions, mpp=0.5):
    return layers(layer(*regions), mpp=mpp)


def halo(*regions):
    """Each region is its type, whether it is negative, and its points."""
    stated = [(f'Type="{kind}" NegativeROA="{hole}"', ring) for kind, hole, ring in regions]
    return f"<Annotations>{layer(*stated, vertex='V')}</Annotations>"
