"""How far a lower precision moves probabilities from fp32's, on real tiles or slides.

python benchmarks/precision.py colorectal/labels.csv --mpp 0.495 --every 15 --precision bf16
"""

import argparse

import numpy as np

import wsikit
from wsikit.cohorts.inputs import collect_inputs
from wsikit.pipeline.execution.runner import Runner
from wsikit.pipeline.run_options import RunOptions
from wsikit.pipeline.settings import RunSettings
from wsikit.planning.options import TileOptions


def predicted(plans, model, precision):
    """The probabilities of every window, and what ran."""
    with Runner(RunOptions(precision=precision, workers=0), RunSettings(model)) as runner:
        scored = list(runner.score(plans))
    ran = scored[-1].provenance.recorded
    return np.concatenate(
        [scores.values for scores in scored]
    ), f"{ran['backend']}, {ran['precision']}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--models", nargs="+", default=["vit_b16", "colorectal_fast", "resnet18"])
    parser.add_argument("--mpp", type=float)
    parser.add_argument("--every", type=int, default=1, help="take one row in so many")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    samples = collect_inputs(options.inputs)[:: options.every]
    for model in map(wsikit.load_model, options.models):
        settings = RunSettings(model, TileOptions(mpp=options.mpp))
        with Runner(RunOptions.in_process(), settings) as runner:
            plans = runner.plan_cohort(samples)
        exact, _ = predicted(plans, model, "fp32")
        half, used = predicted(plans, model, options.precision)
        errors = np.abs(half - exact).max(1)
        agreeing = np.sum(half.argmax(1) == exact.argmax(1))
        print(
            f"{model.name}, {used}: {agreeing} of {len(exact)} top classes "
            f"agree. Probabilities differ by {errors.mean():.4f}, and at most {errors.max():.4f}."
        )


if __name__ == "__main__":
    main()
