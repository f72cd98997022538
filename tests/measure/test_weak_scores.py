import numpy as np
import pytest
from PIL import Image
from tiny import tallies_for

from vitedge.data.folders import image_file
from vitedge.measure.weak_scores import warn_of_weak_score
from vitedge.models.loading import load_model

EVEN, UNEVEN = np.arange(90) % 3, np.repeat([0, 1, 2], [80, 5, 5])
GUESSES = np.arange(90) // 3 % 3


@pytest.fixture
def warning(vit_folder, tmp_path, caplog):
    card = load_model(vit_folder).card

    def of(said, truth, side=40, is_derived=False):
        Image.new("L", (side, side)).save(tmp_path / "a.png")
        answers = tallies_for(card.task, np.eye(3)[said])
        metrics = card.task.figures(answers, card.task.scored(answers, truth, None), card.labels)
        caplog.clear()
        warn_of_weak_score("m", metrics, card, [image_file(tmp_path / "a.png")], is_derived)
        return caplog.text

    return of


def test_a_good_model_gets_no_warning_even_where_one_class_is_most(warning):
    assert not warning(EVEN, EVEN) and not warning(UNEVEN, UNEVEN)


def test_always_the_commonest_class_is_found_out(warning):
    said = warning(np.zeros(90, int), UNEVEN)
    assert "88.9%, no better than always giving the commonest class, 'red'" in said
    assert "All test images are of the class 'red'" in warning(*[np.zeros(90, int)] * 2)


def test_each_cause_gets_its_own_remedy(warning):
    assert "--mean and --std" in warning(GUESSES, EVEN) and "--roi" not in warning(GUESSES, EVEN)
    assert "shrunk 9 times" in warning(GUESSES, EVEN, side=320)
    assert "it calls 'red' 'green'" in warning((EVEN + 1) % 3, EVEN, side=320)
    assert "not at fault" in warning(GUESSES, EVEN, is_derived=True)
    finds_the_rare = np.where(np.arange(90) < 12, 1, UNEVEN)
    assert "each class's recall" in warning(finds_the_rare, UNEVEN)
    assert "too few to tell" in warning(np.array([0, 0, 1, 1, 0, 0]), np.arange(6) // 2)
