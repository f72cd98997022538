"""Make Vision Transformers fit edge devices, and measure what it cost.

The names below are the public API. Everything in the subpackages is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from vitedge.support.errors import InputError as InputError
from vitedge.support.errors import VitedgeError as VitedgeError
from vitedge.version import __version__ as __version__

if TYPE_CHECKING:
    from vitedge.api.benchmark import benchmark as benchmark
    from vitedge.api.compare import compare as compare
    from vitedge.api.compress import compress as compress
    from vitedge.api.demo import demo as demo
    from vitedge.api.doctor import Diagnosis as Diagnosis
    from vitedge.api.doctor import doctor as doctor
    from vitedge.api.drift import drift as drift
    from vitedge.api.evaluate import evaluate as evaluate
    from vitedge.api.export import export_model as export_model
    from vitedge.api.finetune import finetune as finetune
    from vitedge.api.inspect import inspect_model as inspect_model
    from vitedge.api.pack import pack as pack
    from vitedge.api.predict import predict as predict
    from vitedge.api.recipes import list_recipes as list_recipes
    from vitedge.api.report import write_report as write_report
    from vitedge.api.search import search as search
    from vitedge.measure.comparison_schema import Comparison as Comparison
    from vitedge.measure.inspection_schema import Inspection as Inspection
    from vitedge.measure.results import Evaluation as Evaluation
    from vitedge.measure.results import Timing as Timing
    from vitedge.objects.loaded import load_model as load_model
    from vitedge.packs.contents import Pack as Pack
    from vitedge.report.shown import Results as Results
    from vitedge.report.shown import load_results as load_results
    from vitedge.runtime.inference.drift import Drift as Drift
    from vitedge.runtime.inference.predictions import ClipPrediction as ClipPrediction
    from vitedge.runtime.inference.predictions import FramePrediction as FramePrediction
    from vitedge.runtime.inference.predictions import Prediction as Prediction
    from vitedge.runtime.inference.predictor import Predictor as Predictor

# Imported on first use: torch alone takes seconds, and `--help` and `predict` never need it.
_MODULES = {
    "api.benchmark": ["benchmark"],
    "api.compare": ["compare"],
    "api.compress": ["compress"],
    "api.demo": ["demo"],
    "api.doctor": ["Diagnosis", "doctor"],
    "api.drift": ["drift"],
    "api.evaluate": ["evaluate"],
    "api.export": ["export_model"],
    "api.finetune": ["finetune"],
    "api.inspect": ["inspect_model"],
    "api.pack": ["pack"],
    "api.predict": ["predict"],
    "api.recipes": ["list_recipes"],
    "api.report": ["write_report"],
    "api.search": ["search"],
    "measure.comparison_schema": ["Comparison"],
    "measure.inspection_schema": ["Inspection"],
    "measure.results": ["Evaluation", "Timing"],
    "objects.loaded": ["load_model"],
    "packs.contents": ["Pack"],
    "report.shown": ["Results", "load_results"],
    "runtime.inference.drift": ["Drift"],
    "runtime.inference.predictions": ["ClipPrediction", "FramePrediction", "Prediction"],
    "runtime.inference.predictor": ["Predictor"],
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
