"""The one Fisher estimate, against the divergence that it stands for."""

import pytest
import torch
from torch import nn

from vitedge.passes.sensitivity import effect_of, layer_outputs, sensitivities
from vitedge.tasks.classes import Classes


@pytest.mark.parametrize("sign", [1, -1])
def test_one_causes_errors_at_two_layers_add_up_or_cancel(sign):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 5)).requires_grad_(False)
    rows, first = torch.randn(20_000, 4), 0.05 * torch.randn(5)
    errors = {"0": first, "1": sign * 0.5 * network[1].weight @ first}

    def effects(name, _, gradient, images):
        return [("both", effect_of(errors[name], gradient, images))]

    run = layer_outputs(network, dict(network.named_children()))
    found = sensitivities(run, Classes(), rows.split(5000), effects)["both"]
    changed = network[1](network[0](rows) + errors["0"]) + errors["1"]
    expected = Classes().divergence(network(rows).double(), changed.double()).mean()
    assert float(found) == pytest.approx(float(expected), rel=0.05)
