import pytest

from vitedge.deploy.artifact import open_artifact
from vitedge.runtime.backends import load_backend
from vitedge.runtime.engines import ONNXRUNTIME


@pytest.mark.parametrize(
    ("machine", "gmacs", "threads"), [("x86_64", 0.01, 1), ("x86_64", 0.5, 2), ("aarch64", 0.01, 2)]
)
def test_only_a_tiny_model_on_x86_keeps_to_one_thread(
    made_for, monkeypatch, machine, gmacs, threads
):
    model = open_artifact(made_for("onnxruntime")).deployable("tiny").altered(gmacs_exported=gmacs)
    monkeypatch.setattr("platform.machine", lambda: machine)
    session = load_backend(ONNXRUNTIME).open(model, 2, 1)._session
    assert session.get_session_options().intra_op_num_threads == threads
