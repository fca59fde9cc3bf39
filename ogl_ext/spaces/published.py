"""Published architectures, which can be given by name wherever an architecture is read."""

from typing import Any

_SHORT = {
    "max": "max_pool_3x3",
    "avg": "avg_pool_3x3",
    "skip": "skip_connect",
    "sep3": "sep_conv_3x3",
    "sep5": "sep_conv_5x5",
    "dil3": "dil_conv_3x3",
    "dil5": "dil_conv_5x5",
}


def _genotype(**cells: str) -> dict[str, list[tuple[str, int]]]:
    return {
        kind: [(_SHORT[edge[:-2]], int(edge[-1])) for edge in edges.split()]
        for kind, edges in cells.items()
    }


def _mobilenet(**lists: str) -> dict[str, list[int]]:
    return {name: [int(n) for n in digits.replace(" ", "")] for name, digits in lists.items()}


PUBLISHED: dict[str, dict[str, Any]] = {
    # Liu, Simonyan and Yang, 2019
    "DARTS_V1": _genotype(
        normal="sep3~1 sep3~0  skip~0 sep3~1  skip~0 sep3~1  sep3~0 skip~2",
        reduce="max~0 max~1  skip~2 max~0  max~0 skip~2  skip~2 avg~0",
    ),
    "DARTS_V2": _genotype(
        normal="sep3~0 sep3~1  sep3~0 sep3~1  sep3~1 skip~0  skip~0 dil3~2",
        reduce="max~0 max~1  skip~2 max~1  max~0 skip~2  skip~2 max~1",
    ),
    # Li and Talwalkar, 2019; read off the drawing in their supplement
    "RandomNAS": _genotype(
        normal="sep5~0 skip~1  sep5~1 sep3~2  max~0 sep3~2  sep3~1 sep5~2",
        reduce="sep5~0 dil3~1  max~0 avg~1  dil5~0 skip~1  avg~1 dil5~4",
    ),
    # Dong and Yang, 2019
    "GDAS_V1": _genotype(
        normal="skip~0 skip~1  skip~0 sep5~2  sep3~3 skip~0  sep5~4 sep3~3",
        reduce="sep5~0 sep3~1  sep5~2 sep5~1  dil5~2 sep3~1  sep5~0 sep5~1",
    ),
    # Niu et al., 2021
    "AdaXpert-100": _mobilenet(
        depths="43333", ks="3555 5555 5575 3555 5755", ratios="6663 3333 3333 3333 3433"
    ),
    "AdaXpert-1000": _mobilenet(
        depths="44333", ks="7373 7757 7557 5777 7775", ratios="6663 4666 4464 4464 6664"
    ),
}
