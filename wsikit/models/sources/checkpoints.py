"""Read files of pretrained weights, with no way for one to run code."""

import re
import shutil
from http.client import HTTPException
from pathlib import Path

import torch
from safetensors.torch import load_file

from wsikit.errors import WsikitError
from wsikit.files.atomic import replacing
from wsikit.files.cache import cache_dir
from wsikit.interface.messages import Option
from wsikit.models.card import Backbone
from wsikit.models.digests import sha256_of
from wsikit.models.sources import hub

Weights = dict[str, torch.Tensor]

_WRAPPERS = "state_dict", "model_state_dict", "model_state", "model", "net"
# By DataParallel and torch.compile.
_ADDED = re.compile(r"^(_orig_mod\.|module\.)+|(?<=\.)_orig_mod\.")
_PLAIN_DATA = (
    *("argparse.Namespace", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{c}.multiarray.{f}" for c in ("core", "_core") for f in ("scalar", "_reconstruct")),
    *(f"pathlib{home}.{kind}Path" for home in ("", "._local") for kind in ("Posix", "Windows")),
)
_TRANSFORMERS_TO_TIMM = {
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.cls_token": "cls_token",
    "encoder.layer.": "blocks.",
    "attention.output.dense": "attn.proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
    "attention.attention": "attn",
}


class _Ignored:
    """Stands in for a training checkpoint's settings and figures, which are not needed."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, _: object) -> None: ...


def read_weights(path: Path) -> Weights:
    """Safetensors, or a torch file that holds nothing but tensors and plain data."""
    with path.open("rb") as file:
        is_safetensors = file.read(9).endswith(b"{")
    try:
        with torch.serialization.safe_globals([(_Ignored, name) for name in _PLAIN_DATA]):
            found = (
                load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
            )
    except MemoryError:
        raise
    except Exception:  # The unpickler fails on damaged bytes in a dozen ways.
        found = None
    while isinstance(found, dict) and (inner := [key for key in _WRAPPERS if key in found]):
        found = next((found[key] for key in inner if isinstance(found[key], dict)), None)
    if not (isinstance(found, dict) and found and all(map(torch.is_tensor, found.values()))):
        raise WsikitError(
            f"{path} is damaged, or holds more than weights, such as a whole pickled network, and "
            "could run code. Save the weights alone, with torch.save(net.state_dict(), FILE)."
        )
    return {_ADDED.sub("", str(key)): tensor for key, tensor in found.items()}


def keep_checkpoint(path: Path) -> str:
    """Copy a user's file into the cache, so that a card can name it by its hash and not a path."""
    checkpoint = sha256_of(path)
    kept = _kept(checkpoint, path.name)
    if not kept.exists():
        read_weights(path)
        with replacing(kept) as draft:
            shutil.copyfile(path, draft)
    return checkpoint


def download_checkpoint(url: str, name: str) -> Path:
    """A few of timm's weights are at a URL, and not on the hub. timm keeps them here too."""
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        try:
            with replacing(path) as draft:
                torch.hub.download_url_to_file(url, str(draft), progress=False)
                # A download that was cut short, or a proxy's own page, must not be kept.
                read_weights(draft)
        except (OSError, HTTPException, WsikitError) as error:
            raise WsikitError(
                f"Cannot fetch the weights of {name} from {url}. Download that file on another "
                f"machine, and pass {Option('model', f'{name}:FILE')}."
            ) from error
    return path


def pretrained_weights(backbone: Backbone) -> Weights | None:
    """Under timm's names. `None` if the backbone names no source."""
    if backbone.checkpoint:
        path = _kept(backbone.checkpoint, backbone.filename)
    elif backbone.repository:
        path = hub.download(backbone.repository, backbone.filename, backbone.revision)
    else:
        return None
    weights = read_weights(path)
    return _from_transformers(weights) if backbone.family == "transformers" else weights


def _kept(checkpoint: str, filename: str) -> Path:
    suffix = ".safetensors" if filename.endswith(".safetensors") else ".pth"
    return cache_dir("checkpoints") / f"{checkpoint}{suffix}"


def _from_transformers(weights: Weights) -> Weights:
    """A `transformers` ViT keeps query, key and value apart, and timm keeps them as one."""
    renamed = {}
    for key, tensor in weights.items():
        key = key.removeprefix("vit.")
        for theirs, ours in _TRANSFORMERS_TO_TIMM.items():
            key = key.replace(theirs, ours)
        if not key.startswith(("pooler.", "classifier.", "embeddings.mask_token")):
            renamed[key] = tensor
    for key in [key for key in renamed if ".query." in key]:
        parts = [renamed.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        renamed[key.replace("query", "qkv")] = torch.cat(parts)
    return renamed
