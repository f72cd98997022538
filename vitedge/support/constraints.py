"""What the user asks of a model."""

import math
from dataclasses import dataclass, field

from vitedge.support.errors import InputError

# The most images that a test is fitted on hold no lower rate.
LEAST_UNKNOWN_RATE = 0.0002


@dataclass(frozen=True)
class Constraints:
    """Drops are in points against the model as given. `max_escape` is a share of the defects.

    `reject_unknown` is the share of familiar images that may be rejected as unknown.
    """

    max_drop: float | None = None
    max_class_drop: float | None = None
    ok_class: str | None = None
    max_escape: float | None = None
    max_latency: float | None = None
    reject_unknown: float | None = field(default=None, repr=False)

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
        if self.max_latency is not None and not 0 < self.max_latency < math.inf:
            raise InputError(
                f"--max-latency is {self.max_latency:g}. Give milliseconds above 0, such as 40."
            )
        if self.reject_unknown is not None and not LEAST_UNKNOWN_RATE <= self.reject_unknown < 0.5:
            raise InputError(
                f"--reject-unknown is {self.reject_unknown:g}. Give the share of familiar images "
                f"that may be rejected, from {LEAST_UNKNOWN_RATE} to below 0.5, such as 0.02 for "
                "two in a hundred. 0 turns the test off."
            )
        if (self.ok_class is None) != (self.max_escape is None):
            raise InputError(
                "--ok-class and --max-escape go together: the class of good parts, and the share "
                "of defects that may pass, such as 0.01."
            )

    def key(self) -> str:
        """As run folders have stored it since the first release."""
        return repr(self).replace("Constraints", "Demands", 1) + str(self.reject_unknown or "")
