"""What `wsikit models` shows."""

from wsikit.models.loading import bundled_models
from wsikit.models.registry import BACKBONES


def describe_models() -> str:
    lines = ["Trained models, for classify and evaluate:"]
    for card in (model.card for model in bundled_models()):
        lines += [f"  {card.describe()}", f"      classes: {', '.join(card.classes)}"]
    lines += [
        "",
        "Other tools' models, none of them run with its real weights:",
        "  tiatoolbox:NAME      such as tiatoolbox:resnet18-kather100k",
        "  wsinfer:OWNER/NAME   from the hub, or give its folder; TorchScript is code",
        "  hf-hub:OWNER/NAME    a wsikit model folder on the hub",
        "",
        "Backbones, for train and embed (* has been run with its real weights):",
    ]
    name_width = max(map(len, BACKBONES))
    about_width = max(len(entry.about) for entry in BACKBONES.values())
    for name, entry in BACKBONES.items():
        licence = entry.licence if entry.pretrained else "no weights: --mode scratch"
        mark = "*" if entry.verified else " "
        lines.append(f"{mark} {name:{name_width}}  {entry.about:{about_width}}  {licence}")
    lines.append("  Also any timm name, hf-hub:OWNER/NAME, or NAME:FILE with your own weights.")
    return "\n".join(lines)
