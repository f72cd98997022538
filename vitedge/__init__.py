"""Make Vision Transformers fit edge devices, and measure what it cost.

The names below are the public API. Everything in the subpackages is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from vitedge.errors import InputError, VitedgeError
from vitedge.version import __version__

if TYPE_CHECKING:
    from vitedge.api.compressing import compress
    from vitedge.api.demonstrating import demo
    from vitedge.api.diagnosing import Diagnosis, doctor
    from vitedge.api.exporting import export_model
    from vitedge.api.finetuning import finetune
    from vitedge.api.inspecting import inspect_model
    from vitedge.api.listing import list_recipes
    from vitedge.api.measuring import benchmark, evaluate
    from vitedge.api.predicting import predict
    from vitedge.api.reporting import write_report
    from vitedge.api.searching import search
    from vitedge.measure.anatomy import Inspection
    from vitedge.measure.results import Evaluation, Results, Timing, load_results
    from vitedge.runtime.answers import ClipPrediction, FramePrediction, Prediction
    from vitedge.runtime.prediction import Predictor

__all__ = [
    "ClipPrediction",
    "Diagnosis",
    "Evaluation",
    "FramePrediction",
    "InputError",
    "Inspection",
    "Prediction",
    "Predictor",
    "Results",
    "Timing",
    "VitedgeError",
    "__version__",
    "benchmark",
    "compress",
    "demo",
    "doctor",
    "evaluate",
    "export_model",
    "finetune",
    "inspect_model",
    "list_recipes",
    "load_results",
    "predict",
    "search",
    "write_report",
]

# Imported on first use: torch alone takes seconds, and `--help` and `predict` never need it.
_HOMES = {
    "ClipPrediction": "runtime.answers",
    "Diagnosis": "api.diagnosing",
    "Evaluation": "measure.results",
    "FramePrediction": "runtime.answers",
    "Inspection": "measure.anatomy",
    "Prediction": "runtime.answers",
    "Predictor": "runtime.prediction",
    "Results": "measure.results",
    "Timing": "measure.results",
    "benchmark": "api.measuring",
    "compress": "api.compressing",
    "demo": "api.demonstrating",
    "doctor": "api.diagnosing",
    "evaluate": "api.measuring",
    "export_model": "api.exporting",
    "finetune": "api.finetuning",
    "inspect_model": "api.inspecting",
    "list_recipes": "api.listing",
    "load_results": "measure.results",
    "predict": "api.predicting",
    "search": "api.searching",
    "write_report": "api.reporting",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'vitedge' has no attribute '{name}'")
        return getattr(import_module(f"vitedge.{_HOMES[name]}"), name)
