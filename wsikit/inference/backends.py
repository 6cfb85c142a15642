"""Choose what runs an encoder on a CPU: torch, OpenVINO, or OpenVINO in int8."""

from dataclasses import replace

import torch

from wsikit.errors import UsageError
from wsikit.inference.compute import Compute
from wsikit.inference.openvino_encoder import Encode, openvino_encoder
from wsikit.models.loading import Runnable, bundled_models
from wsikit.models.network import Network

# Their top classes in int8 were measured on real tiles. Any other model takes it only on request.
_AGREE_IN_INT8 = "resnet18", "vit_b16"


def choose_twin(
    model: Runnable, network: Network, compute: Compute, asked: str, lanes: int
) -> tuple[Encode | None, str]:
    """A compiled stand-in for the network's encoder, or `None` for torch, and its precision.

    `compute` is resolved, and `asked` is its precision as the user gave it.
    """
    possible = compute.device == "cpu" and compute.backend != "torch"
    if asked == "int8" and not (possible and network.temperature):
        raise UsageError(
            "--precision int8 gives tiles their probabilities on a CPU, through OpenVINO. "
            "Leave it out for a GPU, for features and for a slide-level model."
        )
    if not possible:
        return None, compute.precision
    encoder = network.encoder
    in_torch = torch.autocast("cpu", compute.dtype, compute.precision != "fp32")(encoder.forward)
    if asked == "int8" or (asked == "auto" and compute.top_class_only and _agrees_in_int8(model)):
        int8, rival = replace(compute, precision="int8"), None if asked == "int8" else in_torch
        if twin := openvino_encoder(model, encoder, int8, lanes, rival):
            return twin, "int8"
    rival = None if compute.backend == "openvino" else in_torch
    return openvino_encoder(model, encoder, compute, lanes, rival), compute.precision


def _agrees_in_int8(model: Runnable) -> bool:
    return any(it.digest == model.digest and it.name in _AGREE_IN_INT8 for it in bundled_models())
