"""Looking at what flows through a network's layers, forwards and backwards."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

# A model is surest of images like its training set; softening lets the runners-up count too.
TEMPERATURE = 2.0


def watch_inputs(
    network: nn.Module,
    layers: Mapping[str, nn.Module],
    batches: Iterable[Tensor],
    see: Callable[[str, Tensor], object],
) -> None:
    """Run the network, showing `see` each named layer's input as rows of channels."""
    with torch.no_grad(), _hooked(layers, lambda name, given, _: see(name, given.flatten(0, -2))):
        for pixels in batches:
            network(pixels)


def watch_gradients(
    network: nn.Module,
    layers: Mapping[str, nn.Module],
    batches: Iterable[Tensor],
    see: Callable[[str, Tensor, Tensor], object],
    seed: int,
) -> None:
    """Show `see` each named layer's input, and how much the answer depends on its output.

    For a small change d in the output, the mean of (gradient . d)^2 / 2 is the KL divergence
    that it causes. No labels are needed.
    """
    generator = torch.Generator().manual_seed(seed)

    def on_output(name: str, given: Tensor, output: Tensor) -> None:
        def on_gradient(gradient: Tensor) -> None:
            see(name, values, gradient)

        values = given.detach()
        output.requires_grad_().register_hook(on_gradient)

    with torch.enable_grad(), _hooked(layers, on_output):
        for pixels in batches:
            logits = network(pixels) / TEMPERATURE
            logits.backward(_fisher_direction(logits.detach(), generator))


def divergence(reference: Tensor, logits: Tensor, temperature: float = TEMPERATURE) -> Tensor:
    """Each image's KL divergence from the reference's softened answer."""
    expected, found = ((side / temperature).log_softmax(1) for side in (reference, logits))
    return (expected.exp() * (expected - found)).sum(1)


def _fisher_direction(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A random vector whose covariance is the softmax's Fisher matrix, diag(p) - p p^T."""
    chances = logits.softmax(1)
    signed = chances.sqrt() * (torch.randint(2, logits.shape, generator=generator) * 2 - 1)
    return signed - chances * signed.sum(1, keepdim=True)


@contextmanager
def _hooked(
    layers: Mapping[str, nn.Module], see: Callable[[str, Tensor, Tensor], object]
) -> Iterator[None]:
    def hook(name: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        see(name, inputs[0], output)

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(hook, name)))
        yield
