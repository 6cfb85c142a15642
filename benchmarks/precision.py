"""How often a lower precision gives the same top class as fp32, on real tiles or slides.

    python benchmarks/precision.py colorectal/labels.csv --mpp 0.495 --every 15

A CPU with no bf16 instructions takes seconds a tile. There, --emulate rounds the weights and every
layer's output to bf16 and multiplies in fp32, which is what those instructions do.
"""

import argparse
from dataclasses import dataclass

import numpy as np

import wsikit
from wsikit.cohorts.inputs import collect_inputs
from wsikit.inference.compute import Compute
from wsikit.inference.engine import engine_for
from wsikit.models.loading import Model
from wsikit.pipeline.cutting import Cutting
from wsikit.pipeline.planning import plan_samples
from wsikit.pipeline.predicting import predict_plans


@dataclass(frozen=True)
class Rounded(Model):
    def network(self):
        network = super().network()
        for module in network.encoder.body.bfloat16().float().modules():
            module.register_forward_pre_hook(lambda _, inputs: (rounded(inputs[0]), *inputs[1:]))
            module.register_forward_hook(lambda _, __, output: rounded(output))
        return network


def rounded(tensor):
    return tensor.bfloat16().float()


def predicted(plans, model, compute):
    return np.concatenate(list(predict_plans(plans, model, compute)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--models", nargs="+", default=["resnet18", "vit_b16"])
    parser.add_argument("--mpp", type=float)
    parser.add_argument("--every", type=int, default=1, help="take one row in so many")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--emulate", action="store_true")
    options = parser.parse_args()
    samples = collect_inputs(options.inputs)[:: options.every]
    for model in map(wsikit.load_model, options.models):
        plans = plan_samples(samples, model, Cutting(mpp=options.mpp))
        exact = predicted(plans, model, Compute(precision="fp32"))
        if options.emulate:
            twin = Rounded(model.card, model.folder, f"rounded {model.digest}")
            half = predicted(plans, twin, Compute(precision="fp32", backend="torch"))
            used = "emulated bf16"
        else:
            compute = Compute(precision=options.precision, top_class_only=True)
            half, used = predicted(plans, model, compute), engine_for(model, compute).precision
        errors = np.abs(half - exact).max(1)
        agreeing = np.sum(half.argmax(1) == exact.argmax(1))
        print(
            f"{model.name}, {used}: {agreeing} of {len(exact)} top classes "
            f"agree. Probabilities differ by {errors.mean():.4f}, and at most {errors.max():.4f}."
        )


if __name__ == "__main__":
    main()
