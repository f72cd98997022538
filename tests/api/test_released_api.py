"""Programs that were written for a released version must keep working."""

import inspect
import shlex
from pathlib import Path

import pytest
import typer
import yaml

import vitedge
from vitedge.api.shared.flags import command_line
from vitedge.cli.app import app

RELEASED = yaml.safe_load(Path(__file__).with_name("released.yaml").read_text())


def test_every_name_is_still_public():
    assert set(RELEASED["names"]) <= set(vitedge.__all__)


@pytest.mark.parametrize("name", RELEASED["defaults"])
def test_every_argument_keeps_its_place_and_its_default(name):
    found = inspect.signature(getattr(vitedge, name)).parameters
    positional = [key for key, each in found.items() if each.kind != each.KEYWORD_ONLY]
    assert positional == RELEASED["positional"][name]
    for key, default in RELEASED["defaults"][name].items():
        ours = "required" if found[key].default is found[key].empty else found[key].default
        assert (list(ours) if isinstance(ours, tuple) else ours) == default, key


@pytest.mark.parametrize("name", RELEASED["flags"])
def test_every_flag_is_still_taken(name):
    command = typer.main.get_command(app).commands[name]
    assert set(RELEASED["flags"][name]) <= {
        flag for x in command.params for flag in x.opts + x.secondary_opts
    }


def test_a_misspelt_argument_is_refused():
    with pytest.raises(TypeError, match="max_dorp"):
        vitedge.compress("model", "data", "out", max_dorp=1)


def test_a_recorded_command_gives_the_api_the_same_arguments(run, monkeypatch):
    given = {"baselines": ["a", "b=c d"], "recipe": ["int8", "fast"], "roi": [0.0, 0.0, 0.5, 1.0]}
    given |= {"max_drop": 0.5, "analysis": False, "images": False, "device_python": "my python"}
    command = command_line("compress", vitedge.compress, "m", {"data": "d", "out": "o", **given})
    calls = []

    def record(*_, **options):
        calls.append(options)
        raise vitedge.InputError("Enough.")

    monkeypatch.setattr(vitedge, "compress", record, raising=False)
    run(*shlex.split(command)[1:])
    assert {key: calls[0][key] for key in given} == given
