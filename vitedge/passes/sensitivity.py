"""Watching what flows through a network, and how much its answers depend on that.

The sensitivity of a value is the divergence that changing it alone causes, to second order. This is
the Fisher approximation of BRECQ (Li et al., 2021). Ours samples the model's own probabilities in
place of labels, and keeps the terms off the diagonal.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from vitedge.models.graphs.traced import TracedGraph
from vitedge.tasks.task import TEMPERATURE, Task

Cause = TypeVar("Cause", bound=Hashable)
# Given a layer's name, input and output. What it returns takes the output's place.
OnOutput = Callable[[str, Tensor, Tensor], Tensor | None]
# Runs a network on pixels. The function is shown each value that is watched, as an output.
Watched = Callable[[Tensor, OnOutput], Tensor]
# From a watched value's name, the input, the gradient at the value and the batch size: what each
# cause's error there does to each image, as gradient . error.
Effects = Callable[[str, Tensor, Tensor, int], Iterable[tuple[Cause, Tensor]]]


def layer_outputs(network: nn.Module, layers: Mapping[str, nn.Module]) -> Watched:
    def run(pixels: Tensor, watch: OnOutput) -> Tensor:
        def on_output(name: str, given: Tensor, output: Tensor) -> Tensor:
            watch(name, given, output)
            return output.clone()  # the next layer may work in place

        with forward_hooks(layers, on_output):
            logits: Tensor = network(pixels)
        return logits

    return run


def graph_values(
    graph: TracedGraph, names: Collection[str], see: Callable[[str, Tensor], object]
) -> Watched:
    """Each value is its own input, and is shown to `see` on the way forward."""

    def run(pixels: Tensor, watch: OnOutput) -> Tensor:
        def on_value(name: str, values: Tensor) -> Tensor | None:
            if name not in names:
                return None
            see(name, values.detach())
            watch(name, values, own := values.view_as(values))
            return own

        return graph(pixels, on_value)

    return run


def observe_gradients(
    run: Watched,
    task: Task,
    batches: Iterable[Tensor],
    see: Callable[[str, Tensor, Tensor, int], object],
    seed: int,
) -> None:
    """Show `see` each watched value's name, its input, the gradient at it, and the batch size.

    The gradient samples the Fisher information, so no labels are needed: for a small change d in
    the value, the mean of (gradient . d)^2 / 2 is the divergence that it causes.
    """
    generator = torch.Generator().manual_seed(seed)

    def watch(name: str, given: Tensor, output: Tensor) -> None:
        def on_gradient(gradient: Tensor) -> None:
            see(name, values, gradient, len(pixels))

        values = given.detach()
        output.requires_grad_().register_hook(on_gradient)

    for pixels in batches:
        with torch.enable_grad():
            if (logits := run(pixels, watch) / TEMPERATURE).requires_grad:
                logits.backward(task.fisher_direction(logits.detach(), generator))


def sensitivities(
    run: Watched, task: Task, batches: Iterable[Tensor], effects: Effects[Cause], seed: int = 0
) -> dict[Cause, Tensor]:
    """For each cause, the mean over the images. Its effects at several values add up first."""
    of_batch, rows = dict[Cause, Tensor](), defaultdict[Cause, list[Tensor]](list)

    def see(name: str, values: Tensor, gradient: Tensor, images: int) -> None:
        for cause, effect in effects(name, values, gradient, images):
            of_batch[cause] = of_batch.get(cause, 0) + effect.detach()

    def one_at_a_time() -> Iterator[Tensor]:
        for pixels in batches:
            yield pixels
            while of_batch:
                cause, effect = of_batch.popitem()
                rows[cause].append(effect.square() / 2)

    observe_gradients(run, task, one_at_a_time(), see, seed)
    return {cause: torch.cat(each).mean(0) for cause, each in rows.items()}


def effect_of(error: Tensor, gradient: Tensor, images: int) -> Tensor:
    return (gradient * error).reshape(images, -1).sum(1)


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


@contextmanager
def forward_hooks(layers: Mapping[str, nn.Module], see: OnOutput) -> Iterator[None]:
    def hook(name: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor | None:
        return see(name, inputs[0], output)

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(hook, name)))
        yield
