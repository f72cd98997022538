"""What the user asks of a model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from vitedge.runtime.decoding import MAX_FALSE_REJECTS, Gate
from vitedge.support.messages import InputError

# The most images that a test is fitted on hold no lower rate.
LEAST_UNKNOWN_RATE = 0.0002
# As --ok-class, with no --max-escape, it takes a bundle's threshold away.
NO_CLASS = "none"


@dataclass(frozen=True)
class Constraints:
    """Drops are in points against the model as given. The rest are shares of 1.

    `max_escape` is of the defects, `max_false_rejects` of the good parts, and `reject_unknown` of
    familiar images, which may be rejected as unknown.
    """

    max_drop: float | None = None
    max_class_drop: float | None = None
    ok_class: str | None = None
    max_escape: float | None = None
    max_latency: float | None = None
    reject_unknown: float | None = None
    max_false_rejects: float | None = None

    def __post_init__(self) -> None:
        # A run is keyed by these, and 1 from a script must resume 1.0 from the command line.
        for name, value in vars(self).items():
            if isinstance(value, int):
                object.__setattr__(self, name, str(value) if name == "ok_class" else float(value))
        for flag, points in (("max-drop", self.max_drop), ("max-class-drop", self.max_class_drop)):
            if points is not None and not 0 <= points <= 100:
                raise InputError(f"--{flag} is {points:g}. Give points from 0 to 100, such as 1.")
        if self.max_escape is not None and not 0 < self.max_escape < 1:
            raise InputError(
                f"--max-escape is {self.max_escape:g}. Give a share between 0 and 1, such as 0.01 "
                "for one defect in a hundred."
            )
        if self.max_false_rejects is not None and not 0 < self.max_false_rejects <= 1:
            raise InputError(
                f"--max-false-rejects is {self.max_false_rejects:g}. Give a share above 0 and up "
                "to 1, such as 0.05 for five good parts in a hundred."
            )
        if self.max_latency is not None and not 0 < self.max_latency < math.inf:
            raise InputError(
                f"--max-latency is {self.max_latency:g}. Give milliseconds above 0, such as 40."
            )
        if self.reject_unknown and not LEAST_UNKNOWN_RATE <= self.reject_unknown < 0.5:
            raise InputError(
                f"--reject-unknown is {self.reject_unknown:g}. Give the share of familiar images "
                f"that may be rejected, from {LEAST_UNKNOWN_RATE} to below 0.5, such as 0.02 for "
                "two in a hundred. 0 turns the test off."
            )

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> Self:
        return cls(**{each.name: options.get(each.name) for each in fields(cls)})

    def of_a_detector(self, good_class: str, gate: Gate | None) -> Self:
        """An anomaly model always has a threshold, and needs no limit on escapes for it."""
        if self.reject_unknown:
            raise InputError(
                "An anomaly model rejects unknown images as it is. Leave out --reject-unknown."
            )
        rejects = self.max_false_rejects or (gate.max_false_rejects if gate else MAX_FALSE_REJECTS)
        escapes = self.max_escape or (gate.max_escape if gate else None)
        own = replace(self, ok_class=good_class, max_escape=escapes, max_false_rejects=rejects)
        return replace(own, reject_unknown=None)

    def inheriting(self, gate: Gate | None, unknown_rate: float | None) -> Self:
        """Whatever the model came with holds on, unless it is given anew or turned off."""
        ok_class, escapes, rejects = self.ok_class, self.max_escape, self.max_false_rejects
        if ok_class == NO_CLASS and escapes is None:
            ok_class = None
        elif gate:
            ok_class, escapes = ok_class or gate.ok_class, escapes or gate.max_escape
            rejects = rejects or gate.max_false_rejects
        if (ok_class is None) != (escapes is None):
            raise InputError(
                "--ok-class and --max-escape go together: the class of good parts, and the share "
                "of defects that may pass, such as 0.01."
            )
        if rejects and not escapes:
            raise InputError(
                "--max-false-rejects goes with --ok-class and --max-escape, or with --output "
                "anomaly. Give those."
            )
        rate = unknown_rate if self.reject_unknown is None else self.reject_unknown
        rejects = escapes and (rejects or MAX_FALSE_REJECTS)
        return replace(
            self,
            ok_class=ok_class,
            max_escape=escapes,
            max_false_rejects=rejects,
            reject_unknown=rate or None,
        )
