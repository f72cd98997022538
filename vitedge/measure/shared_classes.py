"""One list of classes for two models, whose own lists may differ in order or in what they hold."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from vitedge.data.folders import ImageFile
from vitedge.data.labels import class_indices, matching_outputs
from vitedge.export.artifact import Manifest
from vitedge.outputs.figures import Answers
from vitedge.runtime.gate import Gate
from vitedge.support.errors import InputError


class SharedClasses:
    """`labels` are the old model's, and then those that only the new one has."""

    def __init__(self, old: Manifest, new: Manifest) -> None:
        self._cards, self.labels = (old, new), list(old.labels)
        places = list(range(len(old.labels))) if old.has_classes_of(new) else self._places_of(new)
        self._places = np.arange(len(old.labels)), np.array(places)
        if min(places) >= len(old.labels):
            raise InputError(
                f"The two models have no class in common: OLD has '{old.labels[0]}' and NEW has "
                f"'{new.labels[0]}'. To name a model's classes, run `vitedge export MODEL --labels "
                "FILE`."
            )

    def knows_any(self, names: Iterable[str]) -> bool:
        names = list(names)
        return any(any(self._matches(names, side).values()) for side in (0, 1))

    def truth(self, images: Sequence[ImageFile]) -> list[int]:
        """A class that only one model has is matched too, and the other then gets it wrong."""
        names = sorted({image.class_name for image in images})
        old, new = (self._matches(names, side) for side in (0, 1))
        for image in images:
            if len(found := old[image.class_name] | new[image.class_name]) != 1:
                class_indices([image] if found else images, self.labels, None)  # says why not
                raise InputError(
                    f"'{image.class_name}' is a different class in each model: "
                    f"{' and '.join(repr(self.labels[at]) for at in sorted(found))}. Label the "
                    "images with their classes' names."
                )
        return [min(old[image.class_name] | new[image.class_name]) for image in images]

    def translated(self, answers: Answers, side: int) -> Answers:
        return replace(answers, best=self._places[side][answers.best])

    def gate(self, side: int) -> Gate | None:
        gate = self._cards[side].gate
        return gate and replace(gate, index=int(self._places[side][gate.index]))

    def warnings(self) -> list[str]:
        old, new = (set(places.tolist()) for places in self._places)
        return [
            f"{lacking} lacks the class '{self.labels[min(missing)]}' ({len(missing)} such), so it "
            "is wrong on every image of that."
            for lacking, missing in (("OLD", new - old), ("NEW", old - new))
            if missing
        ]

    def _places_of(self, new: Manifest) -> list[int]:
        old = self._cards[0]
        names = new.synsets if old.synsets and new.synsets else new.labels
        matches, places = matching_outputs(names, old.labels, old.synsets), []
        for name, label in zip(names, new.labels, strict=True):
            if len(matches[name]) != 1:
                self.labels.append(label)
            places.append(min(matches[name]) if len(matches[name]) == 1 else len(self.labels) - 1)
        return places

    def _matches(self, names: list[str], side: int) -> dict[str, set[int]]:
        card, places = self._cards[side], self._places[side]
        found = matching_outputs(names, card.labels, card.synsets)
        return {name: {int(places[at]) for at in outputs} for name, outputs in found.items()}


def shared_classes(old: Manifest, new: Manifest) -> SharedClasses | None:
    """None for outputs of other kinds, which must be alike in the two models."""
    if old.output.gives_one_class and new.output.gives_one_class:
        return SharedClasses(old, new)
    if old.output_kind != new.output_kind:
        raise InputError(
            f"The output of OLD is '{old.output_kind}', and that of NEW is '{new.output_kind}'. "
            "Make them alike with `vitedge export MODEL --output KIND`, or `vitedge finetune`."
        )
    if not old.has_classes_of(new):
        raise InputError(
            "The two models have different labels, or another order. Give both the same."
        )
    return None
