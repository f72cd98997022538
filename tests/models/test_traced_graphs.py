"""A traced graph, run in PyTorch, against the module that it was traced from."""

import pytest
import torch
from tiny import wrapped
from torch import nn
from torch.nn import functional

from vitedge.models.graphs.traced import OPERATORS, TracedGraph

WEIGHT = torch.linspace(-1, 1, 6 * 3 * 9).view(6, 3, 3, 3)
ROWS = torch.linspace(-1, 1, 32 * 32).view(32, 32)
KERNELS = ROWS.flatten()[:54].reshape(3, 2, 3, 3).clone()
FUNCTIONS = [
    lambda x: functional.conv2d(functional.pad(x, (0, 1, 0, 1)), WEIGHT, stride=2),
    lambda x: functional.conv2d(x, WEIGHT[:, :1], None, 1, 2, 2, 3),
    lambda x: functional.conv2d(x, WEIGHT[:, :, 1:], padding="same"),
    lambda x: functional.conv2d(x, WEIGHT, padding="valid"),
    lambda x: functional.conv1d(x.mean((2, 3))[:, None], WEIGHT[:1, :1, 0], padding=1),
    lambda x: functional.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    lambda x: functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    lambda x: functional.adaptive_avg_pool2d(x, 1) + x.amax(1, keepdim=True) + x.sum(3, True),
    lambda x: functional.pad(x, (1, 2, 3, 0), "reflect") + functional.pad(x, (3, 0, 1, 2), value=1),
    lambda x: functional.interpolate(x, (40, 24), mode="bilinear"),
    lambda x: functional.interpolate(x, scale_factor=2),
    lambda x: functional.conv_transpose2d(x, KERNELS, ROWS[0, :2], 2, 1, 1),
    lambda x: functional.pixel_shuffle(functional.pixel_unshuffle(x, 4), 2),
    lambda x: functional.layer_norm(x, [32]) + functional.instance_norm(x),
    lambda x: functional.batch_norm(x, ROWS[0, :3], ROWS[-1, :3], ROWS[1, :3], ROWS[2, :3]),
    lambda x: functional.normalize(x, dim=1) + x.norm(dim=(2, 3), keepdim=True),
    lambda x: functional.gelu(x) + functional.gelu(x, approximate="tanh") + functional.mish(x),
    lambda x: functional.hardswish(4 * x) + functional.hardsigmoid(4 * x) + functional.silu(x),
    lambda x: functional.relu6(4 * x) + functional.leaky_relu(x, 0.2) + x.relu() + x.clamp(max=1),
    lambda x: (-x).exp() - (x.abs() + 1).sqrt().reciprocal() + x**2 + x.softmax(2),
    lambda x: (x.abs() + 1).log(),
    lambda x: x.maximum(ROWS) + x.minimum(ROWS) + torch.where(ROWS > 0, x, ROWS),
    lambda x: torch.cat([x[:, :, 1::2], x.flip(2)[:, :, :-3], x.roll(3, 2)], 2),
    lambda x: (
        torch.stack(x.split(8, 3), 1).transpose(1, 2).flatten(2)[:, 1].unsqueeze(1).squeeze(1)
    ),
    lambda x: torch.einsum("bchw,wv->bcvh", x, ROWS) + (x @ ROWS).double().float(),
    lambda x: functional.linear(x[:, 0, 0], ROWS, ROWS[0]) + x[:, :1, 0, 0].expand(-1, 32),
]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, pixels):
        return self.function(pixels).flatten(1)


def graph_of(function):
    return TracedGraph.of(wrapped(Function(function)).network.float_graph())


@pytest.mark.parametrize("function", FUNCTIONS, ids=range(len(FUNCTIONS)))
def test_values_and_gradients_are_pytorchs_at_any_batch_size(function):
    graph = graph_of(function)
    assert not graph.opaque
    for images in (3, 1):
        pixels = torch.randn(images, 3, 32, 32, generator=torch.manual_seed(0), requires_grad=True)
        sides = graph(pixels), Function(function)(pixels)
        torch.testing.assert_close(*sides, atol=1e-4, rtol=1e-4)
        gradients = (torch.autograd.grad(each.sin().sum(), pixels)[0] for each in sides)
        torch.testing.assert_close(*gradients, atol=1e-2, rtol=1e-3)


def test_every_operator_is_among_those_functions():
    met = {node.op_type for function in FUNCTIONS for node in graph_of(function).nodes}
    assert OPERATORS.keys() - met <= {"Identity"}
