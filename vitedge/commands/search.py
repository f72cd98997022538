"""`search`: the recipe that suits a budget, found and measured."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack

from vitedge.commands.arguments import harness_for
from vitedge.commands.flow import Assignment, Plan, Request, Rivals, execute, load_assignment
from vitedge.commands.options import (
    DataLike,
    ModelLike,
    PathLike,
    SearchOptions,
    command_line,
    takes_options,
)
from vitedge.data.folders import check_readable
from vitedge.data.sizes import usual_tiles
from vitedge.deploy.artifact import open_artifact
from vitedge.deploy.harness import Harness
from vitedge.deploy.targets import find_target
from vitedge.measure import results as stored
from vitedge.measure.scoring import tallies_of
from vitedge.measure.variants import Entry
from vitedge.passes.teach import MAX_UNLABELLED
from vitedge.pipeline.baselines import build_baseline, effort_like
from vitedge.pipeline.run_folder import RunFolder
from vitedge.recipe_search import driver
from vitedge.recipe_search.latency import median_ms
from vitedge.recipe_search.proposers import NONE, check_students, load_students
from vitedge.recipe_search.race import Deadline
from vitedge.recipe_search.trials import NAME
from vitedge.report.shown import Results
from vitedge.report.terminal import show_results
from vitedge.runtime.errors import BuildError
from vitedge.support.constraints import Constraints
from vitedge.support.files import discard
from vitedge.support.messages import InputError, VitedgeError
from vitedge.training.distributed import on_rank_zero
from vitedge.training.teach import HEAD_ONLY, finetune

# The row of the best single model, where a cascade wins.
SINGLE = f"{NAME}-single"
# In passes of the original over an image: the usual cap beyond the images given, and the least that
# timing and the report take. The original's own weights are slow to try, so they alone get more.
USUAL_PASSES, LEAST_PASSES, TIMES_WITHOUT_STUDENTS = 4000, 300, 3
# A small original makes no student quicker to try, so its pass counts as at least so long.
MIN_SECONDS_OF_A_PASS, MIN_SECONDS_TO_RACE = 0.07, 180
# Of the usual cap, what is added before an uncut model is settled for. The user's cap never grows.
OVERTIME_SHARE = 0.25
# Of the cap, for Python's start and for a last step that overruns.
SPARE_SHARE = 0.03
# In passes, the most that the analysis does between two looks at the clock.
ANALYSIS_STEP = 150


@on_rank_zero
@takes_options
def search(
    model: ModelLike, data: DataLike, out: PathLike, **options: Unpack[SearchOptions]
) -> Results:
    """Find the fastest model within `max_drop` points, or the best within `max_latency` ms.

    A model that lacks the classes in `data` is first given a head for them. `students` are other,
    smaller models that may win in its place: "auto", "none", or names to add. With `cascade`, a
    quick model that passes its unsure images on may win, and `max_latency` bounds its worst case.
    `time_budget` caps the call, in minutes. A missed budget is no error: see `budget.met`.
    """
    command = command_line("search", search, model, {"data": data, "out": out, **options})
    target = find_target(options["target"], options["precision"])
    request = Request.checked(command, model, data, out, options)
    _check_budgets(request.limits, options["time_budget"], options["cascade"])
    check_students(wanted := list(map(str, options["students"])))
    deadline = Deadline()
    return execute(request, harness_for(target, options), partial(_plan, request, wanted, deadline))


def _plan(request: Request, wanted: list[str], deadline: Deadline, harness: Harness) -> Plan:
    options, cascade = request.options, request.options["cascade"]
    source, assignment, lacked_classes = load_assignment(
        request, reads_labels=False, may_teach=True
    )
    driver.check_searchable(source)
    if cascade:
        source.card.require("confidence", "--cascade")
    judge = driver.judge_for(source)
    roles = judge.roles_for(source, assignment.problem(harness))
    check_readable(roles.labelled, source.card.preprocessing)
    driver.warn_if_too_few_score(len(assignment.score), assignment.constraints, assignment.metric)
    students = load_students(wanted, source, harness.target)
    rivals = Rivals.load(options["baselines"], source, assignment, harness, [NAME, SINGLE])
    assignment, records = rivals.assignment, list[stored.SearchRecord]()
    in_torch = driver.seconds_per_pass(source, roles.judging)
    deadline.runs = len(assignment.score) + len(assignment.last_step(harness).images)
    probed = assignment.split.labelled * lacked_classes
    teaching = len({*roles.labelled, *roles.unlabelled, *roles.judging, *roles.confirming, *probed})
    given = {*assignment.split.fit[:MAX_UNLABELLED], *roles.labelled, *roles.confirming, *probed}
    passes = len(assignment.score) + max(len(given), teaching) + USUAL_PASSES
    passes *= max(judge.patience, TIMES_WITHOUT_STUDENTS * (not students))
    tiles = usual_tiles(roles.labelled, source.card.preprocessing)
    one_pass = tiles * max(median_ms([source], harness)[0] / 1000, in_torch / 2)
    cap = _Cap(deadline, options["time_budget"], passes, one_pass)
    cap.check(deadline.runs * one_pass + teaching * tiles * in_torch)

    def make(run: RunFolder) -> list[Entry]:
        problem = assignment.problem(harness, run)
        if lacked_classes:
            finetune(source, problem, HEAD_ONLY)
        # What takes a fixed time is done first, so that the race knows what is left.
        original = _measured_early(rivals.original(problem, run), assignment, harness)
        cap.settle(max(median_ms([], harness, [original.artifact])[0] / 1000, in_torch / 2))
        contest = driver.Contest(
            source, problem, harness, run.workspace.scratch / "candidates", deadline, in_torch
        )
        contest.enter(students, rivals.baselines, baselines_may_win=NONE not in wanted)
        found = contest.find_winner(cascade, run.path)
        records.append(found.record)
        entries = [_measured_early(each, assignment, harness) for each in _entries(found, run)]
        entries += _baseline_entries(contest, run, assignment)
        found.record.baselines_cut_short = contest.cut_short
        if contest.race.was_interrupted:
            found.record.was_interrupted = True
            run.mark_cut_short()
        source.network.to("meta")  # frees the weights before measuring
        return [original, *entries]

    def annotate(results: stored.Results) -> None:
        results.search = record = records[0]
        record.seconds, record.fitted_head = deadline.spent, lacked_classes

    tried = cascade, [each.model.card.source.sha256 for each in students], options["time_budget"]
    names = [each.student.model for each in students if each.student]
    names += [each.student for each in rivals.baselines if each.student]
    key = NAME, rivals.key(), harness.target.key(), tried
    return Plan(assignment, key, make, names, True, annotate, cap.check_time)


@dataclass
class _Cap:
    """The `minutes` that were given, or else so many `passes` of `one_pass` seconds each."""

    deadline: Deadline
    minutes: float | None
    passes: int
    one_pass: float

    def check(self, for_original: float) -> None:
        """Refuse one that leaves the original fewer than so many seconds."""
        least = self.deadline.spent + for_original + LEAST_PASSES * self.one_pass
        if self.minutes and 60 * self.minutes < least:
            enough = math.ceil(11 * least / 60) / 10  # a tenth more, as the next timing may differ
            raise InputError(
                f"A --time-budget of {self.minutes:g} minutes is too short to measure the "
                f"original. Give at least {enough:g}, or fewer images with --limit."
            )

    def settle(self, one_pass: float) -> None:
        """As the race starts, by a second timing. The quicker was the less disturbed."""
        self.one_pass, deadline = min(self.one_pass, one_pass), self.deadline
        deadline.kept = LEAST_PASSES * self.one_pass
        usual = self.passes * max(self.one_pass, MIN_SECONDS_OF_A_PASS)
        usual = max(usual, deadline.spent + deadline.kept + MIN_SECONDS_TO_RACE)
        deadline.seconds = 60 * self.minutes if self.minutes else usual
        deadline.is_firm = bool(self.minutes)
        deadline.overtime = 0 if self.minutes else OVERTIME_SHARE * usual
        deadline.kept += SPARE_SHARE * deadline.seconds

    def check_time(self) -> None:
        end = self.deadline.spent + ANALYSIS_STEP * self.one_pass
        if end > (1 - SPARE_SHARE) * self.deadline.seconds:
            raise VitedgeError("The --time-budget leaves no time for the rest of it.")


def _measured_early(entry: Entry, assignment: Assignment, harness: Harness) -> Entry:
    """Its answers go into the cache, where the flow finds them."""
    last_step = assignment.last_step(harness)
    finished = last_step.finish(entry)
    with suppress(BuildError):  # the flow meets it again, and knows what it means for that row
        if entry.scored:
            harness.prepare(entry.name, artifact := finished.entry.artifact)
            tallies_of(entry.name, artifact, assignment.score, harness)
            if last_step.images and not finished.tallies:
                tallies_of(entry.name, artifact, last_step.images, harness, "Validating")
    return finished.entry


def _baseline_entries(
    contest: driver.Contest, run: RunFolder, assignment: Assignment
) -> list[Entry]:
    """All get their float rows first. Each is scored at once, so that the clock stays true."""
    effort, turns = effort_like(contest.original), dict[str, tuple[list[Entry], Iterator[Entry]]]()
    with contest.race.until_interrupted():
        for baseline in contest.baseline_rows():
            has_time = partial(contest.may_go_on, baseline.name)
            rows = build_baseline(baseline, contest.problem, run, effort, has_time)
            measured = (_measured_early(each, assignment, contest.harness) for each in rows)
            turns[baseline.name] = [next(measured)], measured
        for name, (done, rest) in turns.items():
            done += rest
            contest.unfinished.remove(name)
    return [entry for done, _ in turns.values() for entry in done]


def _entries(found: driver.Found, run: RunFolder) -> list[Entry]:
    """The winner first."""
    entries = []
    for name, bundle in ((NAME, found.winner), (SINGLE, found.single)):
        if bundle:
            discard(folder := run.variant(name))
            bundle.rename(folder)
            entries.append(Entry(name, "compressed", open_artifact(folder), run.relative(folder)))
    discard(run.workspace.scratch / "candidates")
    return entries


def _check_budgets(constraints: Constraints, minutes: float | None, cascade: bool) -> None:
    if constraints.max_drop is None and constraints.max_latency is None:
        raise InputError("A search needs a budget. Give --max-drop POINTS or --max-latency MS.")
    if constraints.max_drop is not None and constraints.max_latency is not None and not cascade:
        raise InputError(
            "--max-drop asks for the fastest model, and --max-latency for the most accurate. "
            "Give one; the results show both figures."
        )
    if minutes is not None and not 0 < minutes < math.inf:
        raise InputError(f"--time-budget is {minutes:g}. Give minutes above 0, such as 30.")


def search_command(**given: Any) -> bool:
    return show_results(search(**given), given["out"])
