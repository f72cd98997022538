"""The latency table, the harm table, the optimiser and the estimate of loss."""

import itertools
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import TARGET, compressed, timm_vit
from torch.utils.flop_counter import FlopCounterMode

from vitedge.calibrate.watching import divergence
from vitedge.models.importers import from_timm
from vitedge.models.structure import BlockStructure, ViTStructure
from vitedge.pipeline import NO_TASK, context_for
from vitedge.recipe import Recipe
from vitedge.searching import harm as harms
from vitedge.searching.judges import regret
from vitedge.searching.latency import LatencyTable, Probe, Work, work_of
from vitedge.searching.optimiser import Optimiser
from vitedge.searching.plans import Plan, Slot, Space, space_of
from vitedge.searching.probes import Prober, _random_plan
from vitedge.searching.trials import trial_logits
from vitedge.searching.variations import Variations
from vitedge.targets.bench import this_cpu

VIT_B = ViTStructure(
    image_size=(224, 224),
    patch_size=16,
    width=768,
    classes=1000,
    blocks=(BlockStructure(heads=12, head_width=64, mlp_width=3072),) * 12,
)
PRICES = np.array([0.1, 1e-6, 0.05, 3e-9, 4e-8, 1e-8, 2e-7, 3e-8, 5e-7, 3e-7, 0.2, 1e-5])
PLAN = Plan((24, 24), (Slot(9, 3, 128), Slot(9, 0, 0), Slot(5, 4, 88), Slot(5, 2, 43)))


@pytest.fixture
def variations(vit, images, tmp_path, monkeypatch):
    monkeypatch.setattr("vitedge.searching.trials.has_fast_bf16", lambda: False)
    context = context_for(vit, Recipe("test"), images, TARGET, NO_TASK)
    return Variations(vit, space_of(vit.network.structure, on_gpu=False), context, tmp_path)


def random_harm(space, seed):
    random = np.random.default_rng(seed)

    def rising(count):
        return np.cumsum([0, *random.exponential(0.01, count - 1)])

    return harms.Harm(
        space,
        rising(len(space.sizes)),
        np.append(random.exponential(0.05, len(space.heads) - 1), np.inf),
        [rising(len(space.tokens)) for _ in space.heads],
        [rising(len(each)) for each in space.heads],
        [rising(len(each)) for each in space.mlps],
    )


def every_plan(space):
    for size in space.sizes:
        choices = [
            [Slot(*each) for each in itertools.product(space.tokens, heads, mlps)]
            + [Slot(tokens, 0, 0) for tokens in space.tokens] * space.can_drop(at)
            for at, (heads, mlps) in enumerate(zip(space.heads, space.mlps, strict=True))
        ]
        for slots in itertools.product(*choices):
            flows = enumerate(space.flows(plan := Plan(size, slots)))
            if all(
                b == a or (b < a and slots[i].heads and space.can_cut(i)) for i, (a, b) in flows
            ):
                yield plan


@given(seed=st.integers(0, 999), price=st.floats(1e-4, 0.1), pooled=st.booleans())
def test_the_optimiser_finds_what_trying_every_plan_finds(seed, price, pooled):
    readout = "pooled" if pooled else "tokens"
    whole = VIT_B.model_copy(update={"blocks": VIT_B.blocks[:2], "readout": readout})
    space = Space(whole, [(224, 224), (192, 192)], [196, 144, 47], [[12, 7]] * 2, [[3072, 512]] * 2)
    optimiser = Optimiser(random_harm(space, seed), LatencyTable((), PRICES), in_int8=True)

    def cost(plan):
        option = optimiser.option(plan)
        return option.harm + price * option.milliseconds

    assert cost(optimiser.best(price)) == pytest.approx(min(map(cost, every_plan(space))))


def test_a_front_trades_harm_for_time_and_can_hold_all_but_the_tokens():
    space = space_of(VIT_B, on_gpu=False)
    optimiser = Optimiser(random_harm(space, 0), LatencyTable((), PRICES), in_int8=True)
    front = optimiser.front(0.05)
    assert front[0].plan == space.untouched and len(front) > 10
    for slower, faster in itertools.pairwise(front):
        assert faster.milliseconds <= 0.95 * slower.milliseconds and faster.harm > slower.harm
    like = front[8].plan
    for option in optimiser.front(0.05, like):
        assert option.plan.size == like.size
        assert [(s.heads, s.mlp) for s in option.plan.slots] == [
            (s.heads, s.mlp) for s in like.slots
        ]


def test_the_table_predicts_shapes_that_it_did_not_time():
    space, draws, noise = space_of(VIT_B, False), Random(1), np.random.default_rng(0)
    shapes = [space.structure(_random_plan(space, draws.randint(1, 12), draws)) for _ in range(40)]
    works = [work_of(shape, shape.linear_names() * bool(at % 5)) for at, shape in enumerate(shapes)]
    table = LatencyTable.fitted([Probe(w, w @ PRICES * noise.normal(1, 0.02)) for w in works[:20]])
    assert np.stack(works[20:]) @ table.prices == pytest.approx(np.stack(works[20:]) @ PRICES, 0.08)


@pytest.mark.parametrize(("width", "depth"), [(192, 12), (384, 12), (768, 12), (1024, 24)])
def test_the_probes_tell_int8_from_float_through_noise(vit, monkeypatch, width, depth):
    block = BlockStructure(heads=width // 64, head_width=64, mlp_width=4 * width)
    whole = VIT_B.model_copy(update={"width": width, "blocks": (block,) * depth})
    # As on a CPU without VNNI, where INT8 gains least.
    prices = PRICES * np.where(np.arange(len(Work)) == Work.INT8_PRODUCTS, 2, 1)
    noise, gains = np.random.default_rng(0), []

    def noisy(_, shapes):
        return [work_of(s, s.quantized) @ prices * noise.normal(1, 0.03) for s in shapes]

    monkeypatch.setattr(
        Prober, "_in_turns", lambda p, shapes, **_: noisy(p, [p._yardstick, *shapes])
    )
    for _ in range(10):
        table = LatencyTable.fitted(Prober(vit.card, this_cpu(1)).survey(space_of(whole, False)))
        gains.append(table.of(whole, ()) / table.of(whole, whole.linear_names()))
    true = work_of(whole, ()) @ prices / (work_of(whole, whole.linear_names()) @ prices)
    assert gains == pytest.approx([true] * 10, rel=0.15)


def test_the_table_counts_the_products_that_pytorch_counts(vit):
    with FlopCounterMode(display=False) as counter:
        vit.network(torch.zeros(1, 3, 32, 32))
    counted = counter.get_flop_counts()["Global"]
    in_layers = sum(count for kind, count in counted.items() if "addmm" in str(kind))
    assert work_of(vit.network.structure, ())[Work.FLOAT_PRODUCTS] == in_layers / 2


def test_a_trial_is_the_model_that_its_recipe_makes(variations, vit, images, unseen):
    before = vit.network(unseen)
    [trial] = variations.models([PLAN])
    steps = [step.record() for step in variations.passes(PLAN)]
    built = compressed(from_timm.convert(timm_vit(), "tiny"), images, *steps)
    assert trial.network.structure == built.network.structure == variations.space.structure(PLAN)
    # Their repairs saw other tokens, so they are close and not equal.
    whole, tried, made = trial_logits([vit, trial, built], images, "")
    assert divergence(made, tried).mean() < 0.3 * divergence(whole, made).mean()
    assert torch.equal(vit.network(unseen), before)


def test_sharing_the_early_blocks_changes_no_answer(variations, images):
    whole = variations.space.untouched
    plans = [whole, *harms.first_trials(variations.space)]
    models = variations.models(plans)
    for model, found in zip(models, trial_logits(models, images[:5], ""), strict=True):
        pixels = np.stack([model.card.preprocessing.load(image.path) for image in images[:5]])
        torch.testing.assert_close(found, model.network(torch.from_numpy(pixels)))


def test_trials_around_a_plan_mend_a_curve_that_was_wrong():
    space = space_of(VIT_B, on_gpu=False)
    first, truth = random_harm(space, 0), random_harm(space, 0)
    truth.mlps[3] = 3 * truth.mlps[3]

    def measure(centre, plans):
        return np.array([[truth.of(plan) - truth.of(centre)] * 4 for plan in plans])

    second = harms.refine(first, space.untouched, measure)
    assert second.mlps[3][1:] == pytest.approx(truth.mlps[3][1:], rel=0.15)
    assert second.mlps[4] == pytest.approx(truth.mlps[4], rel=0.01)


def test_the_bound_on_the_loss_holds_nine_times_in_ten():
    """Labels are drawn from the original's own chances, and the true loss is counted on them."""
    random = np.random.default_rng(0)
    logits = 3 * random.standard_normal((200_000, 10))
    moved = logits + 0.5 * random.standard_normal(logits.shape)
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    true_drop = 100 * np.mean((logits.argmax(1) == labels) * 1.0 - (moved.argmax(1) == labels))
    found = list(map(regret, np.split(logits, 400)[:200], np.split(moved, 400)))
    assert np.mean([each.drop for each in found]) == pytest.approx(true_drop, abs=0.15)
    assert 0.88 <= np.mean([each.bound >= true_drop for each in found]) <= 0.99


def test_label_smoothing_hides_no_loss():
    chances = np.full((200, 1000), 1e-12)
    chances[:, :2] = 0.6, 0.4
    plain, smoothed = np.log(chances), np.log(0.8 * chances + 0.2 / 1000)
    shift = np.eye(1000)[1]
    expected = regret(plain, plain + shift).drop
    assert expected > 10
    assert regret(smoothed, smoothed + shift).drop == pytest.approx(expected, rel=0.01)


def test_a_machine_that_drifts_between_groups_does_not_bend_the_table(vit, monkeypatch, tmp_path):
    # The second group meets a burst of other work, and is timed again after the fourth.
    paces = iter([1, [2, 2, 5, 2, 3, 2], 1.2, 0.9, 1.1, 1.1, 0.7])

    def drifting(_, shapes):
        return (np.array([shape.macs(trimmed=True) for shape in shapes]) * next(paces)).tolist()

    monkeypatch.setenv("VITEDGE_CACHE", str(tmp_path))
    prober, whole = Prober(vit.card, this_cpu(1)), vit.network.structure
    monkeypatch.setattr(Prober, "_medians", drifting)
    surveyed = LatencyTable.fitted(prober.survey(space_of(whole, on_gpu=False)))
    assert surveyed.of(whole, ()) == pytest.approx(0.9 * whole.macs(trimmed=True))
    closer = LatencyTable.fitted(prober.time([whole]))
    assert closer.of(whole, ()) == pytest.approx(0.7 * whole.macs(trimmed=True))
