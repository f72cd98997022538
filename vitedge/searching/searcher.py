"""The order of a search: survey, aim, look closer, distil if there is time, build and check."""

from dataclasses import dataclass

from vitedge.recipe import Recipe
from vitedge.searching.aiming import Aim, nearest_in_harm
from vitedge.searching.finishing import Built, Finisher, Trunk
from vitedge.searching.judges import Estimate
from vitedge.searching.optimiser import COARSE, FINE, Option
from vitedge.searching.setting import Setting
from vitedge.searching.surveyor import Surveyor
from vitedge.searching.teaching import lessons_within_time, taught

# The front is written up to this many times the winner's speed.
FRONT_REACH = 2.5
# Time that is left goes on judging the plans of these multiples of the winner's harm.
ALSO_JUDGED = 3, 1 / 3, 9
DECODING_MS = 5


@dataclass(frozen=True)
class Found:
    """Not every plan on the `front` has been judged."""

    winner: Built
    front: list[tuple[Option, Estimate | None, Recipe]]
    probes: int


def run_search(setting: Setting) -> Found:
    surveyor, start = Surveyor(setting), setting.start
    aim, options = surveyor.aim(), surveyor.optimiser.front(FINE)
    rough = options[aim.along(options, tries=2)]
    setting.clock.each = (rough.milliseconds + DECODING_MS) / 1000
    surveyor.look_closer(rough.plan, with_trials=setting.has_time())
    options, harm = surveyor.optimiser.front(FINE), surveyor.optimiser.harm.of(rough.plan)
    plain = Trunk(start.model, start.steps, surveyor.variations.passes)
    finisher, winner = Finisher(setting, surveyor.optimiser), None
    for lessons in lessons_within_time(setting, surveyor.key):
        surveyor.variations.forget()
        untaught = options[aim.along(options, harm, tries=0)]
        winner = taught(lessons, untaught, plain, surveyor, finisher)
        if setting.task.demands.max_drop is not None:
            options = options[: max(nearest_in_harm(options, winner.option.harm), 1)]
    if not winner or (not winner.holds and setting.has_time()):
        winner = finisher.build(plain, options, aim.along(options, harm))
    front = _front(setting, surveyor, aim, winner.option)
    points = [(each, aim.judged.get(each.plan), finisher.recipe(plain, each)) for each in front]
    return Found(winner, points, len(surveyor.optimiser.table.probes))


def _front(setting: Setting, surveyor: Surveyor, aim: Aim, winner: Option) -> list[Option]:
    optimiser = surveyor.optimiser
    options = optimiser.front(COARSE)
    options = [each for each in options if FRONT_REACH * each.milliseconds >= winner.milliseconds]
    for multiple in ALSO_JUDGED:
        if setting.clock.left > 3 * setting.seconds_to_judge:
            aim.judge(options[nearest_in_harm(options, multiple * winner.harm)])
    fine = [option for option in optimiser.front(FINE) if option.plan in aim.judged]
    by_plan = {option.plan: option for option in (*fine, *options)}
    return sorted(by_plan.values(), key=lambda option: -option.milliseconds)
