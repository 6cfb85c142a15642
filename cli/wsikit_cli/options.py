"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Mpp = Annotated[
    float | None, typer.Option(metavar="X", help="µm/px of the files that state no resolution.")
]
TargetMpp = Annotated[float | None, typer.Option(metavar="X", help="µm/px to work at.")]
TileSize = Annotated[
    int | None, typer.Option(metavar="PX", min=1, help="Tile side, at the working resolution.")
]
Overlap = Annotated[
    int, typer.Option(metavar="PX", min=0, help="Pixels that neighbouring tiles share.")
]
Stain = Annotated[
    str | None,
    typer.Option(metavar="macenko|none", help="Also vahadane, or reinhard with TIAToolbox."),
]
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda|mps", help="Where the network runs.")]
Precision = Annotated[
    str,
    typer.Option(
        metavar="auto|fp32|bf16|fp16",
        help="auto keeps probabilities within about 0.02. Also int8, with OpenVINO.",
    ),
]
BatchSize = Annotated[int | None, typer.Option(metavar="N", min=1, help="Windows in a batch.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is already there.")]
Picture = Annotated[Path, typer.Option(metavar="FILE.png", help="The picture to write.")]
