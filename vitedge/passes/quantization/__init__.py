"""The steps of post-training quantization, for any network, in the order that they run.

Bias correction (Nagel et al., 2019) for a linear layer, from its measured mean input.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping

from torch import Tensor

from vitedge.models.model import Model
from vitedge.models.quantization import ActivationMode, Scheme
from vitedge.passes.base import Context
from vitedge.passes.calibration import ChannelStatistics

SeeTensor = Callable[[str, Tensor], object]


class Quantizer(ABC):
    """The network stays in float until `install`. `tensors` names those that are rounded."""

    mode: ActivationMode = "static"
    tensors: Collection[str]

    def __init__(self, model: Model, context: Context, scheme: Scheme) -> None:
        self._model, self._context, self._scheme = model, context, scheme
        self._count = count = max(1, min(context.calibration.images, len(context.images)))
        self._first_half = range(-(-count // 2))
        self._last_quarter = range(count - max(1, count // 4), count)

    @abstractmethod
    def smooth(self) -> bool:
        """Even out the channels of the layers' inputs, and say whether that could be done."""

    @abstractmethod
    def set_ranges(self) -> None: ...

    @abstractmethod
    def round_weights(self) -> None: ...

    @abstractmethod
    def correct_biases(self) -> None: ...

    @abstractmethod
    def sensitivities(self) -> dict[str, float]:
        """The divergence that quantizing each layer alone causes, on the last quarter of images."""

    def too_sensitive(self, limit: float, own_limits: Mapping[str, float]) -> list[str]:
        found = self.sensitivities()
        return [name for name in found if found[name] > own_limits.get(name, limit)]

    def slower_in_integers(self) -> list[str]:
        return []

    @abstractmethod
    def install(self, float_layers: list[str]) -> None: ...

    @abstractmethod
    def _observe(self, description: str, images: range, see: SeeTensor) -> None:
        """Run the float network, showing `see` each of `tensors`."""

    def _batches(self, description: str, images: range, size: int) -> Iterator[Tensor]:
        pool, preprocessing = self._context.images, self._model.card.preprocessing
        return pool.batches(len(images), preprocessing, description, size, images.start)

    def _channel_statistics(
        self, description: str, as_rows: Callable[[str, Tensor], Tensor | None] = lambda _, x: x
    ) -> dict[str, ChannelStatistics]:
        """On the first half of the images, for the tensors that `as_rows` gives channels of."""
        statistics: dict[str, ChannelStatistics] = {}

        def see(name: str, values: Tensor) -> None:
            if (rows := as_rows(name, values)) is not None:
                statistics.setdefault(name, ChannelStatistics(rows.shape[1])).update(rows)

        self._observe(description, self._first_half, see)
        return statistics


def bias_shift(
    weight: Tensor, rounded_weight: Tensor, mean: Tensor, rounded_mean: Tensor | None = None
) -> Tensor:
    """What cancels each output's mean error. With `rounded_mean`, that of the input's too."""
    if rounded_mean is None:
        return (weight - rounded_weight) @ mean
    return weight @ mean - rounded_weight @ rounded_mean
