"""The paper's two ways for data to grow, cut from one data set."""

from dataclasses import dataclass, replace
from itertools import pairwise

from ogl_ext.adaxpert.growth import with_fingerprint
from ogl_ext.config.flags import Section, setting
from ogl_ext.data import Data, Split
from ogl_ext.errors import InputError

_PERCENTAGES = (10, 20, 40, 80, 100)


@dataclass(frozen=True)
class Scenario(Section):
    title = "scenario"
    kind: str = setting(
        "", "replay growth on --data, and compare", choices=("volume", "classes"), name="scenario"
    )
    growth: tuple[int, ...] = setting((), "percentages of the images, or numbers of classes")
    images: int | None = setting(
        None, "use at most this many images of each split", low=2, name="scenario_images"
    )
    sweep: tuple[float, ...] = setting((0.1, 10.0), "factors on --trade-off to try", low=0)

    def stages(self, data: Data) -> dict[int, Data]:
        """The data at each step of growth. Each holds the one before."""
        least, most = (1, 100) if self.kind == "volume" else (2, len(data.classes))
        usual = sorted({max(least, round(most * share / 100)) for share in _PERCENTAGES})
        growth = self.growth or usual
        rising = len(growth) > 1 and all(a < b for a, b in pairwise(growth))
        if not rising or growth[0] < least or growth[-1] > most:
            raise InputError(
                f"--scenario {self.kind} needs two or more rising sizes from {least} to {most}, "
                f"and has {list(growth)}. Change --growth, or give data with more classes."
            )
        return {size: self._cut(data, size) for size in growth}

    def _cut(self, data: Data, size: int) -> Data:
        classes = data.classes[:size] if self.kind == "classes" else data.classes

        def cut(split: Split, percent: int) -> Split:
            # Any prefix of a split has the classes in proportion.
            count = min(len(split), self.images or len(split))
            part = split.subset(slice(max(len(data.classes), count * percent // 100)))
            return part.subset(part.labels < len(classes))

        percent = size if self.kind == "volume" else 100
        train, valid, test = cut(data.train, percent), cut(data.valid, percent), cut(data.test, 100)
        if not (len(valid) and len(test)):
            raise InputError(
                f"{data.name}: its first {size} classes have no validation or no test images. "
                "Begin --growth with more classes."
            )
        samples = len(train) + len(valid) + len(test)
        splits = replace(data, train=train, valid=valid, test=test)
        return with_fingerprint(replace(splits, classes=classes, samples=samples, notes=()))
