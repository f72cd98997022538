"""What a loaded bundle makes of its networks' outputs. Those are scripted here."""

from dataclasses import asdict
from itertools import cycle
from unittest.mock import MagicMock

import av
import numpy as np
import pytest
import torch
from PIL import Image

from vitedge.deploy.torch_gpu import GraphRunner
from vitedge.models.framing import usual_preprocessing
from vitedge.runtime.backends import Runner
from vitedge.runtime.backends.tensorrt_build import Trtexec, TrtexecRunner
from vitedge.runtime.composition import answer_clip, compose
from vitedge.runtime.decoding import PASSED_ON
from vitedge.runtime.deployable import Deployable
from vitedge.runtime.device.timing import workload_of

GATE = {"ok_class": "good", "index": 0, "max_escape": 0.1, "threshold": 0}
GATE |= {"blank": {"least_contrast": 0}}
PICTURE = Image.effect_noise((32, 32), 60).convert("RGB")


class Scripted(Runner):
    image_size = 8, 8

    def __init__(self, *logits, **others):
        self.calls, self._logits, self._others = 0, cycle(logits), others

    def outputs(self, pixels):
        self.calls += 1
        found = {"logits": next(self._logits), **self._others}
        return {name: np.float32([values]) for name, values in found.items()}


def deployable(name, *inner, **facts):
    manifest = {"model_file": "m", "hashes": {"m": ""}, "precision": "fp32", "outputs": ["logits"]}
    manifest |= {"preprocessing": asdict(usual_preprocessing((8, 8))), "decoder": "one class"}
    return Deployable(name, manifest | {"labels": ["good", "bad"]} | facts, {"m": "m"}, inner)


def predictions_of_a_clip(model, runner, folder, frames, smooth):
    with av.open(path := folder / "clip.mkv", "w") as clip:
        stream = clip.add_stream("ffv1", 10, width=32, height=32)
        for _ in range(frames):
            clip.mux(stream.encode(av.VideoFrame.from_image(PICTURE)))
        clip.mux(stream.encode())
    loaded = compose(model, lambda _: runner)
    return [model.decoder.predict("", x) for x in answer_clip(path, loaded, loaded.run, 1, smooth)]


@pytest.mark.parametrize(("novelty", "passes"), [(0.9, True), (1.1, False), (np.nan, False)])
def test_an_unknown_image_never_passes(novelty, passes):
    model = deployable("one", gate=GATE)
    loaded = compose(model, lambda _: Scripted([5, 0], novelty=[novelty]))
    said = model.decoder.predict("", loaded.run(loaded.prepare(PICTURE)))
    assert (said.label, said.passed, said.known) == ("good", passes, passes)


def test_good_neighbours_do_not_hide_a_defective_frame(tmp_path):
    runner = Scripted([9, 0], [9, 0], [0, 1], [9, 0])
    said = predictions_of_a_clip(deployable("one", gate=GATE), runner, tmp_path, 4, smooth=3)
    assert {each.label for each in said} == {"good"}
    assert [each.passed for each in said] == [True, True, False, True, False]


def test_vectors_are_averaged_over_frames(tmp_path):
    runner = Scripted([1, 0], [3, 2], [8, 7])
    said = predictions_of_a_clip(deployable("one", decoder="vector"), runner, tmp_path, 3, smooth=2)
    assert [each.embedding for each in said] == [[1, 0], [2, 1], [5.5, 4.5], [4, 3]]


def test_the_last_stage_of_a_sure_cascade_runs_only_at_its_worst():
    runners = {"quick": Scripted([9, 0]), "last": Scripted([0, 9])}
    model = deployable("last", deployable("quick"), cascade={"threshold": 0.5})
    loaded = compose(model, lambda part: runners[part.name])
    assert PASSED_ON not in loaded.run(loaded.prepare(PICTURE))
    loaded.timed_run(None, False, 1)()
    assert [each.calls for each in runners.values()] == [2, 0]
    assert loaded.worst_case().run(loaded.prepare(PICTURE))["logits"].tolist() == [0, 9]
    loaded.timed_run(None, True, 1)()
    assert [each.calls for each in runners.values()] == [4, 2]


def tiled_segmenter(**facts):
    framing = asdict(usual_preprocessing((8, 8))) | {"resize": (8, 8), "tile": 8}
    return deployable("tiled", preprocessing=framing, decoder="segments", **facts)


def test_trtexec_times_all_the_tiles_of_a_frame(monkeypatch, tmp_path):
    monkeypatch.setattr(TrtexecRunner, "time", lambda *_: ([2.0] * 60, 0.0))
    trtexec, model = Trtexec("trtexec", "10.3"), tiled_segmenter(tiles=6)
    loaded = compose(model, lambda part: TrtexecRunner(trtexec, tmp_path / "plan", part, 1))
    workload = workload_of(loaded, 1)
    assert workload.time_runs(3) == [12, 12, 12]
    assert workload.keep_busy(1).runs == 10


def test_a_cuda_graph_gets_tiles_in_batches_of_its_own_size(monkeypatch):
    pixels = torch.zeros(1, 3, 8, 8)
    with monkeypatch.context() as no_gpu:
        no_gpu.setattr(torch, "cuda", MagicMock())
        no_gpu.setattr(torch, "zeros", lambda shape, pin_memory: torch.empty(shape))
        runner = GraphRunner(lambda given: given[:, :2], pixels)
    loaded = compose(tiled_segmenter(), lambda _: runner)
    assert loaded.run(loaded.prepare(PICTURE))["logits"].shape == (2, 64, 64)
