"""What a card may not say of its training data, so that a model folder can be shared."""

import re

from wsikit.models.card import Backbone, ModelCard
from wsikit.models.registry import BACKBONES

# A path, a file's name, anything in quotes, or a message that goes on to name a table.
_NAMES_DATA = re.compile(r"""\\|/(?!px\b)|\.[^\W\d]|(?<!\w)['"]|[Nn]o row in |^A table in""")
_WITHHELD = "A warning that names the training data is in the training report only."


def shareable(card: ModelCard) -> ModelCard:
    """The card less what `train` learnt from names. Text that its maker typed for it stays."""
    if "wsikit" not in card.training:
        return card
    # Release 0.1.0 wrote `run`, a hash of the table's rows with their ids.
    training = {key: each for key, each in card.training.items() if key != "run"}
    figures, backbone = dict(card.figures), card.backbone
    if isinstance(warnings := figures.get("warnings"), list):
        kept = (_WITHHELD if _NAMES_DATA.search(str(each)) else str(each) for each in warnings)
        figures["warnings"] = list(dict.fromkeys(kept))
    if backbone.repository is None:
        # Weights from the user's own disk came with the name of their file or folder.
        is_public = training.get("from_hub") or backbone.name in BACKBONES
        training["model"] = name = backbone.name if is_public else backbone.architecture
        filename = Backbone.model_fields["filename"].default
        backbone = backbone.model_copy(update={"name": name, "filename": filename})
    return card.model_copy(update={"training": training, "figures": figures, "backbone": backbone})
