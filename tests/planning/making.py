"""Plans and their scores, as a cohort's are made."""

import numpy as np

from wsikit.inference.compute import Compute
from wsikit.pipeline.predict import score_plans
from wsikit.planning.blocks import OpenSlides
from wsikit.planning.needs import Needs
from wsikit.planning.planner import plan_slide

FP32 = Compute("cpu", "fp32")


def plan_sample(sample, model, options):
    return plan_slide(options.open(sample), sample, Needs.of(model), options)


def predict_plans(plans, model, compute=FP32):
    return [scores.values for scores in score_plans(plans, model, compute)]


def windows_of(plan):
    return plan.block(np.arange(len(plan))).read_whole(OpenSlides())
