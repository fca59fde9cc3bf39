"""The page: headline figures, then the architecture, results, curves, data and settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ogl_ext.report.charts import short_count
from ogl_ext.report.classes import classes_section, interval
from ogl_ext.report.frame import card_row, skipped_files, write_page
from ogl_ext.report.frontier import frontier_section
from ogl_ext.report.markup import Markup, folded, join, remark, section, table, tag
from ogl_ext.report.mistakes import stored_mistakes_section
from ogl_ext.report.progress import candidates_section, curves_section
from ogl_ext.runs import read_json, read_metrics
from ogl_ext.spaces import Space, draw_svg

FILE = "report.html"


def write_report(run: str | Path, space: Space) -> Path:
    """Write the report of a finished run in `space`, from the files in its folder."""
    run = Path(run)
    result, config = read_json(run / "result.json"), read_json(run / "config.json")
    listed = run / "candidates.json"
    candidates = read_json(listed)["candidates"] if listed.exists() else []
    metrics = read_metrics(run)
    title = f"{config['command'].capitalize()} on {Path(result['data']['name']).name or run.name}"
    write_page(
        run / FILE,
        title,
        remark(_method(result, config)),
        _headline(result, config["settings"]),
        frontier_section(result, config["settings"]["retrain_on_valid"]),
        _architecture_section(result, space),
        classes_section(result),
        stored_mistakes_section(run) if result["test_accuracy"] is not None else None,
        curves_section(metrics, "retrain"),
        candidates_section(candidates, space),
        curves_section(metrics, "search"),
        _data_section(result),
        _settings_section(config),
    )
    return run / FILE


def _method(result: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    settings = config["settings"]
    parts = [f"{result['space']} space"]
    if config["command"] == "search":
        parts += [f"{settings['sampler']} sampler", f"method {settings['method']}"]
    seconds = result["seconds"]
    time = f"{seconds / 60:,.1f} min" if seconds >= 100 else f"{seconds:.0f} s"
    parts += [f"{settings['preset']} preset", f"seed {settings['seed']}"]
    return " · ".join([*parts, f"{result['backend']} back end", time])


def _headline(result: Mapping[str, Any], settings: Mapping[str, Any]) -> Markup:
    test, valid, data = result["test_accuracy"], result["valid_accuracy"], result["data"]
    if test is None:
        cards = [("Test accuracy", "none", "the architecture was not retrained")]
    else:
        low, high = interval(round(test * data["test"]), data["test"])
        detail = f"{data['test']:,} unseen images; 95% interval {low:.1%} to {high:.1%}"
        cards = [("Test accuracy", f"{test:.2%}", detail)]
    if result.get("macro_f1") is not None:
        cards.append(("Macro-F1", f"{result['macro_f1']:.2%}", "every class counts alike"))
    if valid is not None:
        inherited = test is None or settings["retrain_on_valid"]
        weights = "the supernet's weights" if inherited else "the retrained weights"
        cards.append(("Validation accuracy", f"{valid:.2%}", f"with {weights}"))
    cards += [
        ("Parameters", short_count(result["params"]), f"{result['params']:,}"),
        ("Multiply-adds", short_count(result["madds"]), f"{result['madds']:,} for one image"),
    ]
    if latency := result.get("latency_ms"):
        cards.append(("Latency", f"{latency:.3g} ms", "in ONNX Runtime, on one thread"))
    return card_row(cards)


def _architecture_section(result: Mapping[str, Any], space: Space) -> Markup:
    architecture = space.from_json(result["architecture"])
    warning = space.collapse_warning(architecture)
    return section(
        "Architecture",
        tag("p", warning, class_="warning") if warning else None,
        tag("div", Markup(draw_svg(space, architecture)), class_="drawing scroll"),
        folded("As text, for ogl retrain", tag("code", space.to_text(architecture))),
    )


def _data_section(result: Mapping[str, Any]) -> Markup:
    data, skipped = result["data"], result["skipped"]
    splits = f"{data['train']:,} training, {data['valid']:,} validation, {data['test']:,} test"
    names = join(tag("bdi", name, class_="chip") for name in result["classes"])
    rows = [
        ("Source", data["name"]),
        ("Images", f"{result['samples']:,} read: {splits}"),
        ("Input", f"{data['channels']}×{data['height']}×{data['width']} (channels, height, width)"),
        ("Classes", folded(f"{len(result['classes']):,}, in label order", names)),
    ]
    if data["notes"]:
        rows.append(("Notes", join(tag("div", note) for note in data["notes"])))
    return section("Data", table((), rows), skipped_files(skipped, "result.json"))


def _settings_section(config: Mapping[str, Any]) -> Markup:
    rows = [(name, value) for name, value in config["settings"].items() if value not in (None, "")]
    versions = ", ".join(f"{name} {version}" for name, version in config["versions"].items())
    return section("Settings", folded("Every setting", table((), rows)), remark(versions))
