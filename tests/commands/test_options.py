"""Options as keyword arguments, and as the flags of a recorded command."""

import shlex

import pytest

import vitedge
from vitedge.commands.options import command_line


def test_a_misspelt_argument_is_refused():
    with pytest.raises(TypeError, match="max_dorp"):
        vitedge.compress("model", "data", "out", max_dorp=1)


def test_a_recorded_command_gives_the_api_the_same_arguments(run, colours, monkeypatch):
    given = {"baselines": ["a", "b=c d"], "recipe": ["int8", "fast"], "roi": [0.0, 0.0, 0.5, 1.0]}
    given |= {"max_drop": 0.5, "analysis": False, "images": False, "device_python": "my python"}
    paths = {"data": colours, "out": "o"}
    command = command_line("compress", vitedge.compress, "m", paths | given)
    calls = []

    def record(*_, **options):
        calls.append(options)
        raise vitedge.InputError("Enough.")

    monkeypatch.setattr("vitedge.commands.compress.compress", record)
    run(*shlex.split(command)[1:])
    assert {key: calls[0][key] for key in given} == given
