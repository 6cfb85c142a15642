"""How far a lower precision moves probabilities from fp32's, on real tiles or slides.

python benchmarks/precision.py colorectal/labels.csv --mpp 0.495 --every 15 --precision bf16
"""

import argparse

import numpy as np

import wsikit
from wsikit.cohorts.inputs import collect_inputs
from wsikit.inference.compute import Compute
from wsikit.inference.engine import Engine
from wsikit.planning.options import Cutting
from wsikit.planning.planner import plan_samples


def predicted(plans, model, compute):
    """The probabilities of every window, and what ran."""
    blocks = (plan.block(indices) for plan in plans for indices in plan.block_indices(64))
    with Engine(model, compute) as engine:
        answers = [
            engine.run(pixels, block.stain_matrix) for block in blocks for pixels, _ in block.read()
        ]
    return np.concatenate(answers), f"{engine.backend}, {engine.precision}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--models", nargs="+", default=["resnet18", "vit_b16"])
    parser.add_argument("--mpp", type=float)
    parser.add_argument("--every", type=int, default=1, help="take one row in so many")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    samples = collect_inputs(options.inputs)[:: options.every]
    for model in map(wsikit.load_model, options.models):
        plans = plan_samples(samples, model, Cutting(mpp=options.mpp))
        exact, _ = predicted(plans, model, Compute(precision="fp32"))
        half, used = predicted(plans, model, Compute(precision=options.precision))
        errors = np.abs(half - exact).max(1)
        agreeing = np.sum(half.argmax(1) == exact.argmax(1))
        print(
            f"{model.name}, {used}: {agreeing} of {len(exact)} top classes "
            f"agree. Probabilities differ by {errors.mean():.4f}, and at most {errors.max():.4f}."
        )


if __name__ == "__main__":
    main()
