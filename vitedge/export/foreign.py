"""A bundle around an ONNX file from another tool. It has no checkpoint, so it can only be run."""

import copy
from dataclasses import asdict, replace
from pathlib import Path

from vitedge.export.artifact import Artifact, open_artifact
from vitedge.export.bundle_files import BundleTarget, card_of_a_new_file, finish_bundle
from vitedge.export.self_test import write_self_test
from vitedge.models.foreign import ForeignModel
from vitedge.models.graphs.cleanup import rename_value
from vitedge.models.graphs.files import save_graph
from vitedge.runtime.backends.onnxruntime_backend import CpuSession
from vitedge.runtime.manifest import MODEL_FILE, OUTPUT_NAME, SELF_TEST_FOLDER, output_name
from vitedge.support.files import staged
from vitedge.support.progress import log


def foreign_bundle(model: ForeignModel, destination: Path, target: BundleTarget) -> Artifact:
    """Made now, unless an interrupted run already finished it. Its work is not counted."""
    full_range = not target.rules.for_gpu and model.has_full_range
    if full_range and not target.is_arm:
        log.warning(
            "%s has INT8 weights of the full range, which can overflow on x86 without VNNI and "
            "cost accuracy there. It is run as it is. If it is for ARM, give --target arm64.",
            model.card.source.name,
        )
    if destination.exists():
        return open_artifact(destination)
    graph, card = copy.deepcopy(model.graph), card_of_a_new_file(model.card)
    rename_value(graph.graph, OUTPUT_NAME, output_name(card.output_kind))
    in_float = "fp16" if model.precision == "fp16" else "fp32"
    deployment = replace(
        target.deployment([]),
        float_precision=in_float,
        weakly_typed=False,
        full_range=full_range and target.is_arm,
        fixed_batch=model.fixed_batch,
    )
    with staged(destination) as folder:
        folder.mkdir()
        save_graph(graph, folder / MODEL_FILE)
        engine = CpuSession.of(folder / MODEL_FILE, deployment)
        write_self_test(folder / SELF_TEST_FOLDER, card.preprocessing, engine)
        facts = {
            "target": target.name,
            "precision": model.precision,
            "deployment": asdict(deployment),
        }
        counts = {"parameters": model.parameters, "gmacs": 0, "gmacs_exported": 0, "checks": {}}
        recipe = {"format_version": 1, "name": "as-given", "passes": []}
        finish_bundle(folder, card, {**facts, **counts, "recipe": recipe})
    return open_artifact(destination)
