"""Make Vision Transformers fit edge devices, and measure what it cost.

The names below are the public API. Everything in the subpackages is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from vitedge.support.messages import InputError as InputError
from vitedge.support.messages import VitedgeError as VitedgeError
from vitedge.version import __version__ as __version__

if TYPE_CHECKING:
    from vitedge.commands.benchmark import benchmark as benchmark
    from vitedge.commands.compare import compare as compare
    from vitedge.commands.compress import compress as compress
    from vitedge.commands.demo import demo as demo
    from vitedge.commands.doctor import Diagnosis as Diagnosis
    from vitedge.commands.doctor import doctor as doctor
    from vitedge.commands.drift import drift as drift
    from vitedge.commands.evaluate import evaluate as evaluate
    from vitedge.commands.export import export_model as export_model
    from vitedge.commands.finetune import finetune as finetune
    from vitedge.commands.inspect import inspect_model as inspect_model
    from vitedge.commands.load_model import load_model as load_model
    from vitedge.commands.pack import pack as pack
    from vitedge.commands.predict import predict as predict
    from vitedge.commands.recipes import list_recipes as list_recipes
    from vitedge.commands.report import write_report as write_report
    from vitedge.commands.search import search as search
    from vitedge.deploy.packs import Pack as Pack
    from vitedge.measure.comparison import Comparison as Comparison
    from vitedge.measure.results import Evaluation as Evaluation
    from vitedge.measure.results import Inspection as Inspection
    from vitedge.measure.results import Timing as Timing
    from vitedge.report.shown import Results as Results
    from vitedge.report.shown import load_results as load_results
    from vitedge.runtime.decoding import ClipPrediction as ClipPrediction
    from vitedge.runtime.decoding import FramePrediction as FramePrediction
    from vitedge.runtime.decoding import Prediction as Prediction
    from vitedge.runtime.drift import Drift as Drift
    from vitedge.runtime.predictor import Predictor as Predictor

# Imported on first use: torch alone takes seconds, and `--help` and `predict` never need it.
_MODULES = {
    "commands.benchmark": ["benchmark"],
    "commands.compare": ["compare"],
    "commands.compress": ["compress"],
    "commands.demo": ["demo"],
    "commands.doctor": ["Diagnosis", "doctor"],
    "commands.drift": ["drift"],
    "commands.recipes": ["list_recipes"],
    "commands.evaluate": ["evaluate"],
    "commands.export": ["export_model"],
    "commands.finetune": ["finetune"],
    "commands.inspect": ["inspect_model"],
    "commands.pack": ["pack"],
    "commands.predict": ["predict"],
    "commands.report": ["write_report"],
    "commands.search": ["search"],
    "measure.comparison": ["Comparison"],
    "measure.results": ["Evaluation", "Inspection", "Timing"],
    "commands.load_model": ["load_model"],
    "deploy.packs": ["Pack"],
    "report.shown": ["Results", "load_results"],
    "runtime.drift": ["Drift"],
    "runtime.decoding": ["ClipPrediction", "FramePrediction", "Prediction"],
    "runtime.predictor": ["Predictor"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted([*_HOMES, "InputError", "VitedgeError", "__version__"])


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'vitedge' has no attribute '{name}'")
        return getattr(import_module(f"vitedge.{_HOMES[name]}"), name)
