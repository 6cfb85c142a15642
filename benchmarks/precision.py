"""How far a lower precision moves probabilities from fp32's, on real tiles or slides.

python benchmarks/precision.py colorectal/labels.csv --mpp 0.495 --every 15 --precision bf16
"""

import argparse

import numpy as np

import wsikit
from wsikit.cohorts.inputs import collect_inputs
from wsikit.inference.compute import Compute
from wsikit.pipeline.predict import plan_cohort, score_plans
from wsikit.planning.options import TileOptions


def predicted(plans, model, compute):
    """The probabilities of every window, and what ran."""
    scored = list(score_plans(plans, model, compute))
    ran = scored[-1].provenance.recorded
    return np.concatenate([it.values for it in scored]), f"{ran['backend']}, {ran['precision']}"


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
        plans = plan_cohort(samples, model, TileOptions(mpp=options.mpp))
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
