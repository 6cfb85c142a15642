import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wsikit_cli import options, runs
from wsikit_cli.columns import Data, with_data_options
from wsikit_cli.display import progress_display

if TYPE_CHECKING:
    from wsikit.cohorts.audit import DataOptions

_NOT_SETTINGS = {"data", "model", "out", "device", "precision", "overwrite", "data_options"}
_NOT_SETTINGS |= {"features", "workers", "scheduler"}


def _option(metavar: str, help_text: str) -> Any:
    return typer.Option(metavar=metavar, help=help_text)


@with_data_options
def train(
    data: Data,
    model: Annotated[str, typer.Option("--model", metavar="BACKBONE", help="See wsikit models.")],
    out: Annotated[Path, _option("DIR", "For the report, and the model in DIR/model.")],
    mode: Annotated[str, _option("probe|finetune|scratch|mil", "What is trained.")] = "probe",
    positive: Annotated[str | None, _option("CLASS", "The disease class.")] = None,
    organ: Annotated[str | None, _option("TEXT", "The tissue, shown with every result.")] = None,
    mpp: options.Mpp = None,
    folds: Annotated[int | None, _option("K", "Cross-validation folds; 5 by default.")] = None,
    test_share: Annotated[float | None, _option("X", "Hold out one test part instead.")] = None,
    val_share: Annotated[float | None, _option("X", "The validation part; 0 for none.")] = None,
    ignore_patients: Annotated[
        bool, typer.Option("--ignore-patients", help="Split by image, which flatters a model.")
    ] = False,
    seed: Annotated[int, _option("N", "For splits, weights and augmentation.")] = 0,
    scale: Annotated[
        str | None, _option("physical|pixel|whole-image", "By default, the data decides.")
    ] = None,
    fit: Annotated[str, _option("squash|crop", "How a whole image becomes square.")] = "squash",
    target_mpp: options.TargetMpp = None,
    tile_size: options.TileSize = None,
    overlap: options.Overlap = 0,
    input_size: Annotated[int | None, _option("PX", "The side of the network's input.")] = None,
    stain: options.Stain = None,
    photographs: Annotated[
        bool, typer.Option("--photographs", help="The images are not stained sections.")
    ] = False,
    crop_to_tissue: Annotated[
        bool, typer.Option("--crop-to-tissue", help="Leave out the glass around the tissue.")
    ] = False,
    outside: Annotated[str | None, _option("CLASS", "For tissue outside all outlines.")] = None,
    augment: Annotated[
        str | None,
        _option(
            "LIST",
            "none, or some of flip,mirror,turn,rotate=20,shift=0.1,zoom=0.2,shear=10,"
            "colour=0.2,stain=1,glass=0.4.",
        ),
    ] = None,
    balance: Annotated[
        str, _option("none|weights|oversample|undersample", "For classes of unequal size.")
    ] = "none",
    stages: Annotated[
        list[str] | None, _option("N[,N]", "Probe: pool these blocks. Repeat for candidates.")
    ] = None,
    pooling: Annotated[
        list[str] | None, _option("own|mean|mean_std", "Probe: how. Repeat for candidates.")
    ] = None,
    penalties: Annotated[
        list[float] | None,
        typer.Option("--penalty", metavar="X", help="Probe: L2 penalty. Repeat for candidates."),
    ] = None,
    views: Annotated[int, _option("N", "Probe: augmented copies of each window.")] = 0,
    unfreeze: Annotated[
        int | None, _option("N", "Finetune: only the last N blocks; 0 for the head alone.")
    ] = None,
    epochs: Annotated[int | None, _option("N", "Passes over the training part.")] = None,
    batch_size: options.BatchSize = None,
    learning_rate: Annotated[float | None, _option("X", "At its peak.")] = None,
    optimiser: Annotated[str, _option("adamw|adam|sgd", "SGD has momentum 0.9.")] = "adamw",
    weight_decay: Annotated[float | None, _option("X", "0.01 for adamw, else 0.")] = None,
    schedule: Annotated[str, _option("cosine|constant|step", "Of the learning rate.")] = "cosine",
    step_epochs: Annotated[int, _option("N", "Epochs between tenfold cuts, for step.")] = 50,
    dropout: Annotated[float | None, _option("X", "Before the head.")] = None,
    patience: Annotated[int | None, _option("N", "Stop after N epochs with no gain.")] = None,
    keep: Annotated[str, _option("loss|accuracy|last", "Which epoch, by validation.")] = "loss",
    name: Annotated[str | None, _option("TEXT", "The model's; by default, the folder's.")] = None,
    credit: Annotated[str | None, _option("TEXT", "Whose training data it is.")] = None,
    licence: Annotated[str | None, _option("TEXT", "The model's licence.")] = None,
    non_tissue: Annotated[list[str] | None, _option("CLASS", "Such as glass. Repeatable.")] = None,
    rule: Annotated[
        str | None, typer.Option("--rule", "--aggregate", metavar="RULE", help="Tiles to a label.")
    ] = None,
    target_accuracy: Annotated[
        float | None, _option("X", "Answer uncertain where needed to reach this accuracy.")
    ] = None,
    features: Annotated[Path | None, _option("DIR", "MIL: the --out of `wsikit embed`.")] = None,
    workers: runs.Workers = None,
    scheduler: runs.Scheduler = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
    *,
    data_options: "DataOptions",
) -> None:
    """Train a model, and report how it does on held-out patients.

    Most runs need only the options down to --mpp. For slides with a label each and no outlines,
    pass --mode mil. Run the same command again to resume after a kill.
    """
    given = dict(locals())
    from wsikit.evaluation.report.wording import summarise
    from wsikit.inference.compute import Compute
    from wsikit.models.folder import model_folder
    from wsikit.training.mil import Embedding
    from wsikit.training.output import MEAN_POOLING
    from wsikit.training.train import train as train_model

    settings = {k: v for k, v in given.items() if k not in _NOT_SETTINGS and v not in (None, [])}
    with progress_display() as progress:
        trained = train_model(
            data,
            model,
            out,
            data_options=data_options,
            compute=Compute(device, precision),
            embedding=Embedding(features, workers, scheduler),
            overwrite=overwrite,
            progress=progress,
            **settings,
        )
    typer.echo(trained.model.card.describe())
    typer.echo(summarise(trained.metrics))
    if baseline := trained.metrics["about"].get(MEAN_POOLING):
        typer.echo(f"{MEAN_POOLING}:\n{textwrap.indent(baseline, '  ')}")
    typer.echo(f"Model: {model_folder(out)}\nReport: {out / 'report.html'}")
