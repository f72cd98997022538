"""The latency table, the harm table, the optimiser and the estimate of loss."""

import itertools
import json
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import TARGET, compressed, timm_vit
from torch.utils.flop_counter import FlopCounterMode

from vitedge.deploy.harness import cpu_harness
from vitedge.models.importers import from_timm
from vitedge.models.network import FACTORABLE, BlockStructure, ViTStructure
from vitedge.pipeline.build import context_for
from vitedge.pipeline.recipe import Recipe
from vitedge.recipe_search.estimator import MARGIN, Estimate, loss_and_error
from vitedge.recipe_search.latency import (
    LatencyModel,
    LatencySample,
    LatencySampler,
    Work,
    _random_subnet,
    count_work,
)
from vitedge.recipe_search.pareto import ParetoSolver
from vitedge.recipe_search.profiler import Supernet, trial_logits
from vitedge.recipe_search.space import (
    BlockConfig,
    SearchSpace,
    SensitivityTable,
    Subnet,
    refine,
    search_space,
    single_changes,
)
from vitedge.recipe_search.trials import few_rows
from vitedge.tasks.classes import Classes
from vitedge.tasks.metrics import TOP_1
from vitedge.training.problem import Problem

VIT_B = ViTStructure(
    image_size=(224, 224),
    patch_size=16,
    width=768,
    classes=1000,
    blocks=(BlockStructure(heads=12, head_width=64, mlp_width=3072),) * 12,
)
RECORDED = json.loads(Path(__file__).with_name("recorded_timings.json").read_text())

COEFFICIENTS = np.array([0.1, 1e-6, 0.05, 3e-9, 4e-8, 1e-8, 2e-7, 3e-8, 5e-7, 3e-7, 0.2, 1e-5])
SUBNET = Subnet(
    (24, 24),
    (BlockConfig(9, 3, 128), BlockConfig(9, 0, 0), BlockConfig(5, 4, 88), BlockConfig(5, 2, 43)),
)


@pytest.fixture
def supernet(vit, images, tmp_path, monkeypatch):
    monkeypatch.setattr("vitedge.training.features.has_fast_bf16", lambda: False)
    context = context_for(Problem(images, TARGET), vit, Recipe("test"))
    return Supernet(vit, search_space(vit.network.structure, on_gpu=False), context, tmp_path)


def estimate(teacher, logits):
    drop, error = loss_and_error(TOP_1, Classes(), *map(torch.from_numpy, (teacher, logits)))
    return Estimate(drop, drop + MARGIN * error)


def random_table(space, seed):
    random = np.random.default_rng(seed)

    def rising(count):
        return np.cumsum([0, *random.exponential(0.01, count - 1)])

    return SensitivityTable(
        space,
        rising(len(space.sizes)),
        np.append(random.exponential(0.05, len(space.heads) - 1), np.inf),
        [rising(len(space.tokens)) for _ in space.heads],
        [rising(len(each)) for each in space.heads],
        [rising(len(each)) for each in space.mlps],
        {place: rising(len(each)) / 8 for place, each in space.ranks.items()},
    )


def every_subnet(space):
    for size in space.sizes:
        ranks = [[space.ranks.get((at, name), [0]) for name in FACTORABLE] for at in range(2)]
        choices = [
            [BlockConfig(*x) for x in itertools.product(space.tokens, heads, mlps, *ranks[at])]
            + [BlockConfig(tokens, 0, 0) for tokens in space.tokens] * space.can_drop(at)
            for at, (heads, mlps) in enumerate(zip(space.heads, space.mlps, strict=True))
        ]
        for blocks in itertools.product(*choices):
            flows = enumerate(space.flows(subnet := Subnet(size, blocks)))
            if all(
                b == a or (b < a and blocks[i].heads and space.can_cut(i)) for i, (a, b) in flows
            ):
                yield subnet


@pytest.mark.slow
@given(seed=st.integers(0, 999), multiplier=st.floats(1e-4, 0.1), pooled=st.booleans())
def test_the_optimiser_finds_what_trying_every_plan_finds(seed, multiplier, pooled):
    readout = "pooled" if pooled else "tokens"
    whole = VIT_B.model_copy(update={"blocks": VIT_B.blocks[:2], "readout": readout})
    ranks = {(0, "fc1"): [0, 384], (0, "fc2"): [0, 256], (1, "qkv"): [0, 320]}
    space = SearchSpace(
        whole, [(224, 224), (192, 192)], [196, 144, 47], [[12, 7]] * 2, [[3072, 512]] * 2, ranks
    )
    solver = ParetoSolver(random_table(space, seed), LatencyModel((), COEFFICIENTS), in_int8=True)

    def cost(subnet):
        point = solver.point(subnet)
        return point.divergence + multiplier * point.milliseconds

    assert cost(solver.best(multiplier)) == pytest.approx(min(map(cost, every_subnet(space))))


@pytest.mark.slow
def test_a_front_trades_harm_for_time():
    space = search_space(VIT_B, on_gpu=False)
    solver = ParetoSolver(random_table(space, 0), LatencyModel((), COEFFICIENTS), in_int8=True)
    front = solver.front(0.05)
    assert front[0].subnet == space.full_subnet and len(front) > 10
    for slower, faster in itertools.pairwise(front):
        assert (
            faster.milliseconds <= 0.95 * slower.milliseconds
            and faster.divergence > slower.divergence
        )


def test_the_fit_recovers_known_prices_from_noisy_times():
    space, draws, noise = search_space(VIT_B, False), Random(1), np.random.default_rng(0)
    shapes = [
        space.structure(_random_subnet(space, draws.randint(1, 12), draws)) for _ in range(40)
    ]
    works = [
        count_work(shape, shape.layer_names if at % 5 else ()) for at, shape in enumerate(shapes)
    ]
    table = LatencyModel.fitted(
        [LatencySample(w, w @ COEFFICIENTS * noise.normal(1, 0.02)) for w in works[:20]]
    )
    assert np.stack(works[20:]) @ table.coefficients == pytest.approx(
        np.stack(works[20:]) @ COEFFICIENTS, 0.08
    )


@pytest.mark.parametrize("where", RECORDED)
def test_the_table_predicts_shapes_that_it_did_not_time(where):
    """The times are those of ViT-Tiny's shapes on a real engine, and not made from the table."""
    rows = RECORDED[where]
    shapes, times = [recorded_shape(row) for row in rows], np.array([row["ms"] for row in rows])
    is_probe = np.array([row["is_probe"] for row in rows])
    works = np.stack(
        [count_work(x, x.layer_names * row["int8"]) for x, row in zip(shapes, rows, strict=True)]
    )
    table = LatencyModel.fitted([*map(LatencySample, works[is_probe], times[is_probe])])
    errors = abs(works @ table.coefficients / times - 1)[~is_probe]
    assert np.median(errors) < 0.15 and errors.max() < 0.3
    # Counting products alone, at the probes' usual price, does worse.
    macs = np.array([shape.macs(trimmed=True) for shape in shapes])
    by_macs = abs(macs * np.median((times / macs)[is_probe]) / times - 1)[~is_probe]
    assert errors.mean() < by_macs.mean()


def recorded_shape(row):
    blocks = [
        BlockStructure(
            heads=heads,
            head_width=64,
            mlp_width=units,
            reduction=keep and {"method": "merge", "keep": keep},
            ranks=ranks,
        )
        for heads, units, keep, ranks in row["blocks"]
    ]
    changes = {"image_size": (row["side"],) * 2, "width": 192, "blocks": tuple(blocks)}
    return VIT_B.model_copy(update=changes)


@pytest.mark.parametrize(("width", "depth"), [(192, 12), (384, 12), (768, 12), (1024, 24)])
def test_the_probes_tell_what_int8_and_ranks_save_through_noise(vit, monkeypatch, width, depth):
    block = BlockStructure(heads=width // 64, head_width=64, mlp_width=4 * width)
    whole = VIT_B.model_copy(update={"width": width, "blocks": (block,) * depth})
    # As on a CPU without VNNI, where INT8 gains least.
    coefficients = COEFFICIENTS * np.where(np.arange(len(Work)) == Work.INT8_PRODUCTS, 2, 1)
    noise, gains, by_ranks = np.random.default_rng(0), [], []
    thin = block.model_copy(update={"ranks": dict.fromkeys(FACTORABLE, width // 4)})
    shapes = whole, whole.model_copy(update={"blocks": (thin,) * depth})
    works = np.stack([count_work(shape, shape.layer_names) for shape in shapes])

    def noisy(_, shapes):
        return [count_work(s, s.quantized) @ coefficients * noise.normal(1, 0.03) for s in shapes]

    monkeypatch.setattr(
        LatencySampler, "_in_turns", lambda p, shapes, **_: noisy(p, [p.reference, *shapes])
    )
    for _ in range(10):
        table = LatencyModel.fitted(
            LatencySampler(vit.card, cpu_harness(1)).sample(search_space(whole, False))
        )
        gains.append(table.of(whole, ()) / table.of(whole, whole.layer_names))
        by_ranks.append(np.divide(*works @ table.coefficients))
    true = (
        count_work(whole, ()) @ coefficients / (count_work(whole, whole.layer_names) @ coefficients)
    )
    assert gains == pytest.approx([true] * 10, rel=0.15)
    assert by_ranks == pytest.approx([np.divide(*works @ coefficients)] * 10, rel=0.15)


@pytest.mark.parametrize("ranks", [{}, {"qkv": 9, "fc1": 11, "fc2": 20}])
def test_the_table_counts_the_products_that_pytorch_counts(vit, images, ranks):
    vit = compressed(vit, images, {"low_rank": {"ranks": [ranks] * 4}})
    with FlopCounterMode(display=False) as counter:
        vit.network(torch.zeros(1, 3, 32, 32))
    counted = counter.get_flop_counts()["Global"]
    in_layers = sum(count for kind, count in counted.items() if "addmm" in str(kind))
    assert count_work(vit.network.structure, ())[Work.FLOAT_PRODUCTS] == in_layers / 2


def test_a_trial_is_the_model_that_its_recipe_makes(supernet, vit, images, unseen):
    before = vit.network(unseen)
    [trial] = supernet.models([SUBNET])
    steps = [step.record() for step in supernet.passes(SUBNET)]
    built = compressed(from_timm.convert(timm_vit(), "tiny"), images, *steps)
    assert trial.network.structure == built.network.structure == supernet.space.structure(SUBNET)
    # Their repairs saw other tokens, so they are close and not equal.
    whole, tried, made = trial_logits([vit, trial, built], images, "")
    assert Classes().divergence(made, tried).mean() < 0.3 * Classes().divergence(whole, made).mean()
    assert torch.equal(vit.network(unseen), before)


def test_a_trial_of_ranks_alone_is_exactly_what_its_recipe_makes(supernet, images, unseen):
    subnet = supernet.space.full_subnet.changed(0, qkv=10, fc2=15).changed(2, fc1=5)
    steps = [step.record() for step in supernet.passes(subnet)]
    built = compressed(from_timm.convert(timm_vit(), "tiny"), images, *steps)
    assert built.network.structure == supernet.space.structure(subnet)
    assert torch.equal(supernet.model(subnet).network(unseen), built.network(unseen))


def test_sharing_the_early_blocks_changes_no_answer(supernet, images):
    whole = supernet.space.full_subnet
    subnets = [whole, *single_changes(supernet.space)]
    models = supernet.models(subnets)
    for model, found in zip(models, trial_logits(models, images[:5], ""), strict=True):
        pixels = np.stack([model.card.preprocessing.load(image.path) for image in images[:5]])
        torch.testing.assert_close(found, model.network(torch.from_numpy(pixels)))


def test_trials_around_a_plan_mend_a_curve_that_was_wrong():
    space = search_space(VIT_B, on_gpu=False)
    first, truth = random_table(space, 0), random_table(space, 0)
    truth.mlps[3] = 3 * truth.mlps[3]

    def measure(centre, subnets):
        return np.array([[truth.of(subnet) - truth.of(centre)] * 4 for subnet in subnets])

    second = refine(first, space.full_subnet, measure)
    assert second.mlps[3][1:] == pytest.approx(truth.mlps[3][1:], rel=0.15)
    assert second.mlps[4] == pytest.approx(truth.mlps[4], rel=0.01)


@pytest.mark.slow
def test_the_bound_on_the_loss_holds_nine_times_in_ten():
    """Labels are drawn from the original's own chances, and the true loss is counted on them."""
    random = np.random.default_rng(0)
    logits = 3 * random.standard_normal((200_000, 10))
    moved = logits + 0.5 * random.standard_normal(logits.shape)
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    true_drop = 100 * np.mean((logits.argmax(1) == labels) * 1.0 - (moved.argmax(1) == labels))
    found = list(map(estimate, np.split(logits, 400)[:200], np.split(moved, 400)))
    assert np.mean([each.drop for each in found]) == pytest.approx(true_drop, abs=0.15)
    assert 0.88 <= np.mean([each.bound >= true_drop for each in found]) <= 0.99


def test_label_smoothing_hides_no_loss():
    chances = np.full((200, 1000), 1e-12)
    chances[:, :2] = 0.6, 0.4
    plain, smoothed = np.log(chances), np.log(0.8 * chances + 0.2 / 1000)
    shift = np.eye(1000)[1]
    expected = estimate(plain, plain + shift).drop
    assert expected > 10
    assert estimate(smoothed, smoothed + shift).drop == pytest.approx(expected, rel=0.01)


def test_a_machine_that_drifts_between_groups_does_not_bend_the_table(vit, monkeypatch, tmp_path):
    # The second group meets a burst of other work, and is timed again after the fourth.
    paces = iter([1, [2, 2, 5, 2, 3, 2], 1.2, 0.9, 1.1, 1.1, 0.7])

    def drifting(_, shapes):
        return (np.array([shape.macs(trimmed=True) for shape in shapes]) * next(paces)).tolist()

    monkeypatch.setenv("VITEDGE_CACHE", str(tmp_path))
    sampler, whole = LatencySampler(vit.card, cpu_harness(1)), vit.network.structure
    monkeypatch.setattr(LatencySampler, "_medians", drifting)
    surveyed = LatencyModel.fitted(sampler.sample(search_space(whole, on_gpu=False)))
    assert surveyed.of(whole, ()) == pytest.approx(1.1 * whole.macs(trimmed=True))


@pytest.mark.parametrize(("classes", "each"), [(99, 10), (6, 200), (40, 10), (1000, 1)])
def test_the_first_rung_has_several_images_of_each_of_its_classes(classes, each):
    names = [*range(classes)] * each
    counts = Counter(names[row] for row in few_rows(names))
    assert len(counts) == min(classes, 40) and counts.total() == min(400, 40 * each)
    assert max(counts.values()) - min(counts.values()) <= 1
