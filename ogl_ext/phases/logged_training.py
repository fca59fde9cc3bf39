"""A training within a run: it is logged, shown, saved and resumed."""

from collections.abc import Callable

from ogl_ext.engine.run import Run
from ogl_ext.training import DivergedError, Trainer
from ogl_ext.training.loop import name_last_skipped

# By the training's name in metrics.jsonl: its title, and the flag of its learning rate.
_NAMES = {"search": ("Supernet", "--lr"), "retrain": ("Retraining", "--retrain-lr")}


def train(
    run: Run, name: str, trainer: Trainer, validate: Callable[[], float | None] = lambda: None
) -> None:
    """`validate` is called after every logged step, and may give an accuracy to log with it."""
    if "trainer" in run.state:
        trainer.load_state_dict(run.state.pop("trainer"))
    recipe, (title, rate_flag) = trainer.recipe, _NAMES[name]
    skipped, valid_note = 0, ""
    with run.progress(title, recipe.steps, trainer.index) as reached:
        try:
            for line in trainer.run():
                note = None
                if line is not None:
                    if (accuracy := validate()) is not None:
                        line["valid_accuracy"] = accuracy
                        valid_note = f"  valid {accuracy:.1%}"
                    run.log({"phase": name} | line)
                    if line["loss"] is not None:
                        note = f"loss {line['loss']:.3f}{valid_note}"
                    if line["skipped_steps"] > 2 * skipped:
                        skipped = line["skipped_steps"]
                        run.display.warn(
                            f"{skipped} of {trainer.index} steps were skipped, because the "
                            f"loss or a gradient was not finite.{name_last_skipped(line)}"
                        )
                epoch_ended = trainer.index % recipe.steps_per_epoch == 0
                due = (epoch_ended and run.saving_is_cheap) or trainer.index == recipe.steps
                reached(trainer.index, note, lambda: {"trainer": trainer.state_dict()}, due)
        except DivergedError as error:
            raise DivergedError(f"{error} Start a new run with a lower {rate_flag}.") from None
    trainer.synchronise_buffers()
