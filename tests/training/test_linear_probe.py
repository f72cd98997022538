import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from vitedge.models.card import Card
from vitedge.runtime.manifest import upgrade_card
from vitedge.support.messages import InputError
from vitedge.support.settings import parse, read_yaml
from vitedge.tasks.classes import Classes
from vitedge.training import heads
from vitedge.training.features import head_inputs
from vitedge.training.heads import Examples
from vitedge.training.settings import Effort


@given(
    seed=st.integers(0, 1000),
    columns=st.sampled_from([3, 40]),
    together=st.integers(1, 4),
    penalty=st.sampled_from([0.01, 1.0]),
)
def test_held_out_answers_are_those_of_refitting_without_each_set(seed, columns, together, penalty):
    random = np.random.default_rng(seed)
    truth, weights = np.arange(24) % 3, random.uniform(0.2, 3, 3)
    features = random.normal(truth[:, None], random.uniform(0.5, 9, columns), (24, columns))
    sets = np.arange(24).reshape(-1, together).tolist()
    examples = heads.Examples(torch.tensor(truth), torch.tensor(weights), sets)
    found = heads.solve(torch.tensor(features), examples, penalty)

    spread = features.std(0) + heads.MIN_SPREAD * features.std(0).mean()
    rows = np.c_[(features - features.mean(0)) / spread / columns**0.5, [heads.BIAS_FEATURE] * 24]

    def refitted(without):
        kept = np.setdiff1d(range(24), without)
        targets = np.eye(3)[truth[kept]] - 1 / 3
        fit = Ridge(penalty, fit_intercept=False).fit(rows[kept], targets, weights[truth[kept]])
        return fit.predict(rows)

    expected = np.concatenate([refitted(some)[some] for some in sets])
    np.testing.assert_allclose(found.held_out * found.temperature, expected, atol=1e-4)
    logits = features @ found.weight.numpy().T + found.bias.numpy()
    np.testing.assert_allclose(logits * found.temperature, refitted([]), atol=1e-4)


@pytest.mark.parametrize("temperature", [0.25, 3])
def test_the_temperature_of_labels_drawn_from_known_scores_is_recovered(temperature):
    torch.manual_seed(0)
    logits = 2 * torch.randn(5000, 4)
    truth = torch.multinomial(logits.softmax(1), 1)[:, 0]
    assert Classes().fit_temperature(logits * temperature, truth)[0] == pytest.approx(
        temperature, rel=0.06
    )


def test_a_faultless_set_does_not_make_the_scores_certain():
    logits = torch.eye(2).repeat(9, 1)
    temperature, _ = Classes().fit_temperature(logits, logits.argmax(1))
    assert float((logits / temperature).softmax(1).max()) == pytest.approx(1 - 1 / 40, abs=1e-3)


def test_a_class_name_needs_no_quotes_in_yaml(tmp_path):
    (tmp_path / "a.yaml").write_text("class_weights: {1: 2, 007: 3, no: 4, 1.50: 5}")
    found = parse(Effort, read_yaml(tmp_path / "a.yaml"), "a.yaml").class_weights
    assert found == {"1": 2, "007": 3, "no": 4, "1.50": 5}


def test_class_weights_average_one_and_refuse_an_unknown_name():
    truth, labels = torch.tensor([0, 0, 0, 1]), ["good", "dent"]
    assert Classes().class_weights("balanced", truth, labels).tolist() == pytest.approx([2 / 3, 2])
    assert Classes().class_weights({"dent": 5}, truth, labels).tolist() == [0.5, 2.5]
    assert Classes().class_weights("none", truth, labels).tolist() == [1, 1]
    with pytest.raises(InputError, match=r"'dnet'.*Did you mean 'dent'"):
        Classes().class_weights({"dnet": 5}, truth, labels)


def test_balancing_finds_a_rare_class():
    torch.manual_seed(0)
    truth = (torch.arange(1000) < 15).long()
    features, sets = torch.randn(1000, 4) + truth[:, None], [[row] for row in range(1000)]

    def recall(kind):
        examples = heads.Examples(truth, Classes().class_weights(kind, truth, "ab"), sets)
        return float(heads.solve(features, examples).held_out[:15].argmax(1).float().mean())

    assert recall("none") < 0.3 < 0.7 < recall("balanced")


def test_features_are_cached_across_heads_but_not_across_bodies(vit, images):
    first, runs = head_inputs(vit, images), []
    vit.network.register_forward_hook(lambda *_: runs.append(1))
    vit.reset_head(["a", "b"])
    assert torch.equal(head_inputs(vit, images[::-1]), first.flip(0)) and not runs
    vit.network.norm.bias += 1
    torch.testing.assert_close(head_inputs(vit, images), first + 1)


def test_a_probe_of_format_2_is_known_to_have_seen_its_images(vit):
    record = vit.card.model_dump(exclude={"probed_on", "trained_on", "gate"})
    record |= {"fitted_on": ["a", "b"], "steps": [{"probe": {"images": 2, "penalty": 1}}]}
    assert Card(**upgrade_card(record)).probed_on == ["a", "b"]
    assert Card(**upgrade_card(record | {"probed_on": []})).probed_on == []


def test_a_class_of_one_part_cannot_be_held_out():
    examples = Examples(torch.tensor([0, 0, 1, 1, 1]), torch.ones(2), [[0, 1], [2, 3], [4]])
    assert examples.can_hold_out.tolist() == [False, False, True, True, True]


@pytest.mark.parametrize(
    ("step", "elsewhere"), [("probe", False), ("finetune", False), ("resize", True)]
)
def test_the_steps_of_an_earlier_card_say_where_it_learned_its_classes(vit, step, elsewhere):
    record = vit.card.model_dump(exclude={"was_trained_elsewhere"}) | {"steps": [{step: {}}]}
    assert Card(**upgrade_card(record)).was_trained_elsewhere == elsewhere
