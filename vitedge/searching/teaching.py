"""Spending the time that is left on distillation, so that a faster plan meets the budget."""

from vitedge.models.model import Model
from vitedge.models.vit import ViT
from vitedge.passes.distill import MOST_HELD_OUT, Distill
from vitedge.progress import log
from vitedge.searching.aiming import nearest_in_harm
from vitedge.searching.finishing import Built, Finisher, Trunk
from vitedge.searching.memory import remembered
from vitedge.searching.optimiser import FINE, Option
from vitedge.searching.plans import Plan
from vitedge.searching.setting import Setting
from vitedge.searching.surveyor import Surveyor
from vitedge.searching.variations import shallow_copy, token_schedule

# With fewer, it wins back less than the time would in judging.
LEAST_IMAGES, LEAST_STEPS = 200, 600
MOST_EPOCHS = 4
# A step on one image, in trials of the original: the teacher's answer, and the student both ways.
STEP_COST = 3.6
# What is left of a plan's harm after it, as a first guess. The tokens are tuned afterwards.
HARM_LEFT = 0.8


def lessons_within_time(setting: Setting, key: object) -> list[Distill]:
    """One pass or none. A candidate that gets a head of its own is not trained any further."""

    def choose() -> list[Distill]:
        spare = setting.clock.left - 2 * (setting.seconds_to_build + setting.seconds_to_judge)
        steps = int(spare / (STEP_COST * setting.pace.in_trial)) - MOST_HELD_OUT // 2
        # More images teach more than more epochs do.
        count = min(setting.start.fitting, steps)
        if count < LEAST_IMAGES or steps < LEAST_STEPS or setting.start.estimator.last_steps:
            return []
        return [Distill(images=count, epochs=min(steps // count, MOST_EPOCHS))]

    inputs = key, setting.task.demands, setting.clock.seconds
    return remembered("lessons", inputs, list[Distill], choose)


def taught(
    lessons: Distill, untaught: Option, plain: Trunk, surveyor: Surveyor, finisher: Finisher
) -> Built:
    """`untaught` is the option that would meet the budget without them."""
    option, aim = untaught, surveyor.aim()
    if aim.demands.max_drop is not None:
        options = surveyor.optimiser.front(FINE)
        option = options[nearest_in_harm(options, untaught.harm / HARM_LEFT)]
    log.info("Distilling the plan for %.3g ms.", option.milliseconds)
    model, steps = finisher.applied(plain.model, [*plain.passes(option.plan), lessons])

    def with_tokens(plan: Plan) -> Model:
        trial = shallow_copy(model)
        assert isinstance(trial.network, ViT)
        token_schedule(plan).schedule(trial.network)
        return trial

    # Tokens have no weights, so their schedule can still move either way.
    trunk = Trunk(model, [*plain.steps, *steps], lambda plan: [token_schedule(plan)])
    options = surveyor.optimiser.front(FINE, like=option.plan)
    place = surveyor.aim((option.plan, lessons), with_tokens).along(options, option.harm)
    return finisher.build(trunk, options, place)
