"""A model as the user names it: with their own weights, class names, kind of output and framing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from vitedge.data.labels import is_nameless
from vitedge.models.card import Card, check_labels, name_outputs, read_as, read_labels
from vitedge.models.framing import Framing
from vitedge.runtime.manifest import find_bundle, read_manifest
from vitedge.support.messages import InputError, log
from vitedge.tasks.task import CLASSES

if TYPE_CHECKING:
    from vitedge.models.foreign import ForeignModel
    from vitedge.models.importers.state_files import Recorded
    from vitedge.models.model import Model


@dataclass(frozen=True)
class ModelSpec:
    """A `module` of the user's goes by `name`. `classes` are their data set's, in its own order."""

    name: str
    weights: Path | Mapping[str, Any] | None = None
    labels: Path | Sequence[str] | None = None
    framing: Framing = field(default_factory=Framing)
    output: str | None = None
    module: Any = None
    classes: Sequence[str] = ()
    recorded: "Recorded | None" = None

    @property
    def is_changed(self) -> bool:
        given = self.weights, self.labels, self.module, self.output
        return bool(self.framing) or any(each is not None for each in given)

    @property
    def is_bundle(self) -> bool:
        """Or a module that was loaded from one."""
        if self.module is None:
            return find_bundle(self.name) is not None
        return isinstance(getattr(self.module, "card", None), Card)

    @property
    def remembered_grouping(self) -> str | None:
        """The --group-by that a bundle was made with."""
        if self.module is not None:
            return self.module.card.group_by if self.is_bundle else None
        bundle = find_bundle(self.name)
        return read_manifest(bundle).get("group_by") if bundle else None

    @property
    def is_onnx(self) -> bool:
        return self.module is None and is_onnx_file(self.name)

    def label_names(self) -> list[str] | None:
        if self.labels is None:
            return None
        return (
            read_labels(self.labels) if isinstance(self.labels, Path) else check_labels(self.labels)
        )

    def with_recorded(self) -> Self:
        """With what its file of weights says, wherever the user has not."""
        weights = self.weights
        if weights is None or self.recorded or self.module is not None or self.is_onnx:
            return self
        from vitedge.models.importers.state_files import origin_of, recorded
        from vitedge.models.importers.weights import adapter_in

        if adapter_in(weights) or self.is_bundle:
            return self
        found = recorded(weights)
        return replace(
            self, framing=found.beneath(self.framing, origin_of(weights)), recorded=found
        )

    def load(self, or_architecture: bool = False) -> "Model":
        spec = self.with_recorded()
        model = spec.load_as_given(or_architecture)
        if (names := spec.label_names()) and spec.takes_class_names(model):
            from vitedge.models.importers.class_names import name_classes

            name_classes(model, names)
        if spec.output:
            model.read_output_as(spec.output)
        spec._name_outputs(model.card)
        model.take_framing(spec.framing)
        return model

    def takes_class_names(self, model: "Model") -> bool:
        """Other weights would no longer match the text side."""
        if (
            model.card.labels
            or self.module is not None
            or self.weights
            or self.output not in (None, CLASSES)
        ):
            return False
        from vitedge.models.importers.class_names import reads_text

        return reads_text(model)

    def load_as_given(self, or_architecture: bool = False) -> "Model":
        """With only its weights. The framing fills in what its files leave open."""
        # Imported late, so that a bundle is measured without torch.
        from vitedge.models import loading

        if self.module is not None:
            from vitedge.models.importers import from_module

            return from_module.load(
                self.module, self.weights, self.framing.size, bool(self.framing.is_grey)
            )
        load = loading.load_model_or_architecture if or_architecture else loading.load_model
        return load(self.name, self.weights, self.framing)

    def load_onnx(self) -> "ForeignModel":
        from vitedge.models.foreign import load_foreign

        if self.weights is not None:
            raise InputError(
                f"{self.name} is an ONNX file, which has its own weights. Drop --weights."
            )
        model = load_foreign(Path(self.name), self.framing.size)
        if self.output:
            read_as(model.card, self.output)
        self._name_outputs(model.card)
        model.card.preprocessing = self.framing.applied_to(model.card.preprocessing)
        return model

    def warn_of_assumed(self, card: Card, size_is_known: bool) -> None:
        name = str(self.weights) if isinstance(self.weights, Path) else self.name
        said = self.framing.describe_assumed(name, card.preprocessing, size_is_known)
        if said and card.framing_is_assumed:
            log.warning(said)

    def _name_outputs(self, card: Card) -> None:
        if not card.labels and self.classes:
            return  # any labels have named the data set's targets
        if (names := self.label_names()) is not None:
            name_outputs(
                card, names, str(self.labels) if isinstance(self.labels, Path) else "`labels`"
            )
        elif self.recorded and self.recorded.labels and card.labels:
            if self.recorded.labels != card.synsets:
                name_outputs(card, check_labels(self.recorded.labels), "The file of weights")
        elif len(self.classes) == len(card.labels) and is_nameless(card.labels):
            card.labels = list(self.classes)


def is_onnx_file(name: str) -> bool:
    return name.lower().endswith(".onnx") and not Path(name).is_dir()
