"""Forward and backward hooks that show what flows through a network's layers."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from vitedge.models.model import Model
from vitedge.outputs.kind import TEMPERATURE

# Given a layer's name, input and output. What it returns takes the output's place.
OnOutput = Callable[[str, Tensor, Tensor], Tensor | None]


def observe_inputs(
    network: nn.Module,
    layers: Mapping[str, nn.Module],
    batches: Iterable[Tensor],
    see: Callable[[str, Tensor], object],
) -> None:
    """Run the network, showing `see` each named layer's input as rows of channels."""

    def on_output(name: str, given: Tensor, _: Tensor) -> None:
        values = given.movedim(1, -1) if isinstance(layers[name], nn.Conv2d) else given
        see(name, values.flatten(0, -2))

    with torch.no_grad(), forward_hooks(layers, on_output):
        for pixels in batches:
            network(pixels)


def observe_gradients(
    model: Model,
    layers: Mapping[str, nn.Module],
    batches: Iterable[Tensor],
    see: Callable[[str, Tensor, Tensor, int], object],
    seed: int,
) -> None:
    """Show `see` each named layer's input, the gradient at its output, and the batch size.

    The gradient samples the Fisher information, so no labels are needed: for a small change d in
    the output, the mean of (gradient . d)^2 / 2 is the divergence that it causes.
    """
    generator = torch.Generator().manual_seed(seed)

    def on_output(name: str, given: Tensor, output: Tensor) -> Tensor:
        def on_gradient(gradient: Tensor) -> None:
            see(name, values, gradient, len(pixels))

        values = given.detach()
        output.requires_grad_().register_hook(on_gradient)
        return output.clone()  # the next layer may work in place

    with torch.enable_grad(), forward_hooks(layers, on_output):
        for pixels in batches:
            logits = model.network(pixels) / TEMPERATURE
            logits.backward(model.card.output.fisher_direction(logits.detach(), generator))


@contextmanager
def forward_hooks(layers: Mapping[str, nn.Module], see: OnOutput) -> Iterator[None]:
    def hook(name: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor | None:
        return see(name, inputs[0], output)

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(hook, name)))
        yield
