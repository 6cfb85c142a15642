"""Plans and their scores, as a cohort's are made."""

import numpy as np

from wsikit.inference.compute import Compute
from wsikit.pipeline.execution.runner import Runner
from wsikit.pipeline.run_options import RunOptions
from wsikit.pipeline.settings import RunSettings
from wsikit.planning.blocks import OpenSlides
from wsikit.planning.needs import Needs
from wsikit.planning.planner import plan_slide

FP32 = Compute("cpu", "fp32")


def plan_sample(sample, model, options):
    return plan_slide(options.open(sample), sample, Needs.of(model), options)


def plan_cohort(samples, model, options):
    with Runner(RunOptions.in_process(), RunSettings(model, options)) as runner:
        return runner.plan_cohort(samples)


def predict_plans(plans, model, compute=FP32):
    with Runner(RunOptions.in_process(compute), RunSettings(model)) as runner:
        return [scores.values for scores in runner.score(plans)]


def windows_of(plan):
    return plan.block(np.arange(len(plan))).read_whole(OpenSlides())
