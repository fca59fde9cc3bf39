"""A split is a list of positions in the data set's one pool of images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from ogl_ext.data.holdout import spread_classes
from ogl_ext.data.images import ArrayImages, Images
from ogl_ext.data.preprocessing import Box, Preprocessing
from ogl_ext.data.workers import Progress, for_each_image

# Of a GPU's free memory, the images may take this much. Training needs the rest.
_GPU_SHARE = 0.25


class Pool:
    """Every image of a data set, streamed from its source until `hold_in_memory` is called."""

    def __init__(
        self,
        collections: Sequence[Images],
        labels: np.ndarray,
        preprocessing: Preprocessing,
        name: Callable[[int], str] = "image {}".format,
    ) -> None:
        self.labels = labels
        self.name = name  # of the image at a position
        self.keys = np.concatenate([images.keys for images in collections])
        self.sizes = np.concatenate([images.sizes for images in collections])
        self.preprocessing = preprocessing
        self._collections = list(collections)
        self._starts = np.cumsum([0, *(len(images.keys) for images in collections)])
        self._held: dict[torch.device, torch.Tensor] = {}
        self._too_small: set[torch.device] = set()

    @property
    def streamed(self) -> bool:
        return not self._held

    def hold_in_memory(self, progress: Progress | None) -> None:
        target = self.preprocessing
        shape = (target.height, target.width, target.channels)
        held = np.empty((len(self.labels), *shape), np.uint8)
        for images, (start, stop) in zip(self._collections, pairwise(self._starts), strict=True):
            if isinstance(images, ArrayImages) and images.array.shape[1:] == shape:
                held[start:stop] = images.array
                continue
            loaded = for_each_image(self._read, range(start, stop), "Loading", progress)
            for position, image in enumerate(loaded, start):
                held[position] = image
        self._held[torch.device("cpu")] = torch.from_numpy(held)
        self._collections.clear()

    def settle_on(self, device: torch.device) -> bool:
        """Copy the held images to the device if they fit, and say whether they are there."""
        if self.streamed or device in self._too_small:
            return False
        if device.type == "cuda" and device not in self._held:
            # What torch has reserved, and does not use, is free too.
            spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free = torch.cuda.mem_get_info(device)[0] + spare
            if self.on(torch.device("cpu")).nbytes > _GPU_SHARE * free:
                self._too_small.add(device)
                return False
        self.on(device)
        return True

    def on(self, device: torch.device) -> torch.Tensor:
        """All held images as N×H×W×C bytes, copied to the device the first time."""
        if device not in self._held:
            self._held[device] = self._held[torch.device("cpu")].to(device)
        return self._held[device]

    def read(self, positions: np.ndarray, boxes: Sequence[Box] | None = None) -> np.ndarray:
        """Some images as N×H×W×C bytes on the host. Only streamed images can be cut to boxes."""
        if not self.streamed:
            return self.on(torch.device("cpu")).numpy()[positions]
        return np.stack(
            [self._read(at, boxes[row] if boxes else None) for row, at in enumerate(positions)]
        )

    def _read(self, position: int, box: Box | None = None) -> np.ndarray:
        part = int(np.searchsorted(self._starts, position, side="right")) - 1
        index = int(position - self._starts[part])
        image = self._collections[part].read(index, self.preprocessing.least_side)
        return self.preprocessing.fit(self.preprocessing.to_bytes(image, "An image"), box)


@dataclass(frozen=True, eq=False)
class Split:
    """Labelled images in a fixed order. As loaded, every prefix has the classes in proportion."""

    pool: Pool
    positions: np.ndarray

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def labels(self) -> torch.Tensor:
        return torch.from_numpy(self.pool.labels[self.positions])

    @property
    def keys(self) -> np.ndarray:
        """A hash of each image's content, the same in every data set that holds the image."""
        return self.pool.keys[self.positions]

    def subset(self, which: slice | Sequence[int] | np.ndarray | torch.Tensor) -> Split:
        """The images at a slice, at indices, or under a mask. No pixels are copied."""
        index = which if isinstance(which, slice) else np.asarray(which)
        empty = isinstance(index, np.ndarray) and not index.size
        return Split(self.pool, self.positions[slice(0) if empty else index])

    def halves(self) -> tuple[Split, Split]:
        """Two halves with the same classes; a class's odd image goes to the first."""
        labels = self.pool.labels[self.positions]
        second = np.zeros(len(self), bool)
        for label in np.unique(labels):
            members = np.flatnonzero(labels == label)
            second[members[(len(members) + 1) // 2 :]] = True
        return self.subset(~second).spread(), self.subset(second).spread()

    def spread(self) -> Split:
        """The same images, ordered by content alone so that every prefix is stratified."""
        return self.subset(spread_classes(self.pool.labels[self.positions], self.keys))

    def __add__(self, other: Split) -> Split:
        if other.pool is not self.pool:
            raise ValueError("only splits of one data set can be joined")
        return Split(self.pool, np.concatenate([self.positions, other.positions]))
