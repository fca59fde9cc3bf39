"""What a run has found: `architecture.json` and `result.json`."""

from typing import Any

from ogl_ext.deploy.latency import latency_ms
from ogl_ext.deploy.latency_estimate import architecture_onnx
from ogl_ext.deploy.runtime import missing_packages
from ogl_ext.engine.run import RESULT, Result, Run
from ogl_ext.engine.setup import Setup
from ogl_ext.spaces import Architecture
from ogl_ext.training import Tally


def record_choice(run: Run, architecture: Any, **figures: Any) -> None:
    """`architecture` is in its JSON form. `figures` are what selection measured of it."""
    run.state["selected"] = {"architecture": architecture, **figures}
    network = run.setup.describe_network(run.setup.network_size)
    run.write_json("architecture.json", {"architecture": architecture} | network)


def chosen_architecture(run: Run) -> Architecture:
    return run.setup.space.from_json(run.state["selected"]["architecture"])


def figures_of(tally: Tally) -> Result:
    return {
        "test_accuracy": tally.score().accuracy,
        "macro_f1": tally.macro_f1(),
        "per_class": tally.per_class(),
        "confusion": tally.confusion(),
    }


def conditions(setup: Setup) -> Result:
    """The part of a result that does not depend on the model."""
    data = setup.data
    return {
        "backend": setup.backend,
        "samples": data.samples,
        "skipped": [dict(entry) for entry in data.skipped],
        "data": {
            "name": data.name,
            **{name: len(getattr(data, name)) for name in ("train", "valid", "test")},
            **{name: getattr(data, name) for name in ("channels", "height", "width")},
            "notes": list(data.notes),
        },
    }


def latency_of(setup: Setup, architecture: Architecture) -> float | None:
    """None without ONNX Runtime, or for a network that ONNX cannot express."""
    if missing_packages() or not setup.group.is_leader:
        return None
    try:
        if setup.latency:
            return round(setup.latency.timed(architecture), 4)
        model = architecture_onnx(setup.space, architecture, setup.task, setup.network_size)
        return round(latency_ms(model), 4)
    except Exception:  # ONNX Runtime's errors share no class, and the run is sound without this
        return None


def write_result(run: Run, **changes: Any) -> None:
    run.write_json(RESULT, result_of(run) | changes)


def result_of(run: Run) -> Result:
    setup, entry = run.setup, run.state["selected"]
    supernet_accuracy = entry.get("final_accuracy", entry.get("accuracy"))
    result = {
        "space": setup.settings.run.space,
        "architecture": entry["architecture"],
        "method": setup.settings.supernet.method,
        **setup.cost(chosen_architecture(run))._asdict(),
        "latency_ms": latency_of(setup, chosen_architecture(run)),
        "supernet_accuracy": supernet_accuracy,
        "valid_accuracy": supernet_accuracy,
        **dict.fromkeys(["test_accuracy", "macro_f1"]),
        "seconds": round(run.seconds, 1),
        "classes": list(setup.data.classes),
        **conditions(setup),
        **dict.fromkeys(["per_class", "confusion"]),
    }
    return result | run.state.get("retrained", {})
