"""Making each model of the peer benchmark in a process of its own, and opening it to run."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import stock_tools
import torch
from by_hand import assembled, tuned
from common import THREADS, Cost, alone

import vitedge
from vitedge.data.folders import unlabelled_images
from vitedge.data.roles import draw
from vitedge.deploy.artifact import open_artifact
from vitedge.deploy.targets import find_target
from vitedge.models.loading import load_model
from vitedge.pipeline.build import build_bundle
from vitedge.pipeline.recipe import load_recipe
from vitedge.runtime.backends import Runner, load_backend
from vitedge.runtime.backends.onnxruntime_backend import open_session, session_options
from vitedge.runtime.deployable import Deployable, Deployment
from vitedge.runtime.engines import find_engine
from vitedge.runtime.inputs.preprocessing import Preprocessing
from vitedge.training.problem import Problem

TUNING_IMAGES = 200
IN_PYTORCH = "pytorch"


@dataclass(frozen=True)
class Contender:
    """`kind` is `float`, `stock`, `by hand` or `vitedge`. `budget` is the one that it aimed at."""

    name: str
    kind: str
    file: str
    engine: str
    side: int
    budget: float | None = None

    @property
    def megabytes(self) -> float:
        file = Path(self.file)
        return sum(each.stat().st_size for each in file.parent.glob(f"{file.stem}.*")) / 1e6

    def open(self, preprocessing: Preprocessing, batch_size: int) -> Runner:
        if self.engine == IN_PYTORCH:
            return _InPyTorch(torch.load(self.file, weights_only=False), preprocessing.size)
        if self.engine == "onnxruntime" and self.kind in ("stock", "by hand"):
            return _AtOneBatchSize(Path(self.file), preprocessing.size, batch_size)
        # OpenVINO's default, too, is bf16 wherever the CPU has it.
        made = Deployment(self.engine, "bf16" if self.engine == "openvino" else "fp32")
        model = Deployable.of_file(self.name, Path(self.file), "int8", preprocessing, made)
        return load_backend(find_engine(self.engine)).open(model, THREADS, batch_size)


class _AtOneBatchSize(Runner):
    """As fast as a file exported for that size, whose sums over shapes are then constants."""

    def __init__(self, file: Path, image_size: tuple[int, int], batch_size: int):
        options = session_options(THREADS)
        options.add_free_dimension_override_by_name("batch", batch_size)
        self._session, self.image_size = open_session(file, options), image_size

    def outputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        return {"logits": self._session.run(None, {"pixels": pixels})[0]}


class _InPyTorch(Runner):
    def __init__(self, module: torch.nn.Module, image_size: tuple[int, int]):
        self._module, self.image_size = module, image_size

    @torch.no_grad()
    def outputs(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        return {"logits": self._module(torch.from_numpy(pixels)).float().numpy()}


@dataclass(frozen=True)
class Workshop:
    model: str
    data: Path
    calibration: Path
    out: Path

    def made(self, job: str, *arguments: object) -> list[tuple[Contender, Cost]]:
        """What an earlier run left in `out` is taken as it is, with the cost that it had then."""
        record = self.out / ("-".join([job, *map(str, arguments)]) + ".json")
        if not record.exists():
            found, cost = alone(getattr(self, job), *arguments)
            record.write_text(json.dumps([list(map(asdict, found)), asdict(cost)]))
        found, cost = json.loads(record.read_text())
        return [(Contender(**each), Cost(**cost)) for each in found]

    def original(self) -> list[Contender]:
        vitedge.export_model(self.model, self.out / "original")
        stock_tools.write_float(stock_tools.Stock(self.model), self._input.size, self._stock)
        return [self._bundle("FP32", "float", "original")]

    def search(self, budget: float, target: str, minutes: float) -> list[Contender]:
        folder = f"search-{budget:g}-{target}"
        given = {"calibration": self.calibration, "baselines": ["none"], "threads": THREADS}
        wanted = {"max_drop": budget, "target": target, "time_budget": minutes, "analysis": False}
        vitedge.search(self.model, self.data, self.out / folder, **given, **wanted)
        return [self._bundle(f"search, {budget:g} pt, {target}", "vitedge", folder, budget)]

    def recipe(self, name: str, target: str) -> list[Contender]:
        images, folder = unlabelled_images(self.calibration), f"{name}-{target}"
        problem = Problem(images, find_target(target))
        build_bundle(
            problem, load_model(self.model), load_recipe(name), self.out / folder / "bundle"
        )
        return [self._bundle(f"{name}, {target}", "vitedge", folder)]

    def dynamic(self) -> list[Contender]:
        stock_tools.write_dynamic(self._stock, file := self.out / "ort-dynamic.onnx")
        return [self._of_stock("ONNX Runtime, dynamic", file, "onnxruntime")]

    def static(self) -> list[Contender]:
        file = self.out / "ort-static.onnx"
        stock_tools.write_static(self._stock, file, self._images, self._input)
        return [self._of_stock("ONNX Runtime, static", file, "onnxruntime")]

    def nncf(self) -> list[Contender]:
        stock_tools.write_nncf(self._stock, file := self.out / "ir.xml", self._images, self._input)
        return [self._of_stock("NNCF on OpenVINO", file, "openvino")]

    def neural_compressor(self) -> list[Contender]:
        torch.save(stock_tools.neural_compressor(self.model), file := self.out / "inc.pt")
        return [self._of_stock("Neural Compressor, 4 bits", file, IN_PYTORCH)]

    def by_hand(self, method: str, *budgets: float) -> list[Contender]:
        model, found = load_model(self.model), []
        chosen = tuned(model, method, budgets, self._images[:TUNING_IMAGES])
        for budget, steps in zip(budgets, chosen, strict=True):
            made, file = assembled(model, method, steps), self.out / f"{method}-{steps}.onnx"
            size, in_float = made.card.preprocessing.size, self.out / "scratch.onnx"
            stock_tools.write_float(made.network, size, in_float)
            stock_tools.write_dynamic(in_float, file)
            name = f"merging {steps} a block" if method == "merging" else f"{size[0]} px"
            name = f"Dynamic, {name} ({budget:g} pt)"
            found.append(Contender(name, "by hand", str(file), "onnxruntime", size[0], budget))
        return found

    @property
    def _input(self) -> Preprocessing:
        return open_artifact(self.out / "original" / "bundle").manifest.preprocessing

    @property
    def _stock(self) -> Path:
        return self.out / "stock.onnx"

    @property
    def _images(self) -> list:
        return draw(unlabelled_images(self.calibration), None)

    def _of_stock(self, name: str, file: Path, engine: str) -> Contender:
        return Contender(name, "stock", str(file), engine, self._input.size[0])

    def _bundle(self, name: str, kind: str, folder: str, budget: float | None = None) -> Contender:
        artifact = open_artifact(self.out / folder / "bundle")
        engine, side = artifact.manifest.deployment.engine, artifact.manifest.preprocessing.size[0]
        return Contender(name, kind, str(artifact.model_file), engine, side, budget)
