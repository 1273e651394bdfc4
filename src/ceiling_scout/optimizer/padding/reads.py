"""Ways in which a graph reads some positions of a padded tensor. Each call is checked for reading real tokens only.

`wanted` lists what is fetched from the device, together with the masks. `kept` is [batch, length].
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ceiling_scout.optimizer.padding.packing import as_grid
from ceiling_scout.optimizer.padding.tokenwise import Axes


@dataclass(frozen=True)
class Unless:
    """All positions but those where a tensor holds `value`: an ignored target, or the zero of a mask."""

    node: Node
    axes: Axes
    value: int

    @property
    def nodes(self) -> list[Node]:
        return [self.node]

    def wanted(self, values: dict[Node, Any], shape: tuple[int, int]) -> list[Tensor]:
        is_read = as_grid(values[self.node] != self.value, self.axes, shape)
        return [is_read if is_read.ndim == 2 else is_read.flatten(2).any(2)]

    def spares_padding(self, kept: np.ndarray, fetched: list[np.ndarray], values: dict[Node, Any]) -> bool:
        return not (fetched[0] > kept).any()


@dataclass(frozen=True)
class Indexed:
    """`x[rows, columns]`, as for a first or last token. Either may hold tensors or sizes."""

    rows: Any
    columns: Any

    @property
    def nodes(self) -> list[Node]:
        nodes: list[Node] = []
        map_arg((self.rows, self.columns), nodes.append)
        return nodes

    def wanted(self, values: dict[Node, Any], shape: tuple[int, int]) -> list[Tensor]:
        return [values[node] for node in self.nodes if isinstance(values[node], Tensor)]

    def spares_padding(self, kept: np.ndarray, fetched: list[np.ndarray], values: dict[Node, Any]) -> bool:
        return _all_kept(kept, self.on_host(fetched, values))

    def on_host(self, fetched: list[np.ndarray], values: dict[Node, Any]) -> Any:
        tensors = [node for node in self.nodes if isinstance(values[node], Tensor)]
        on_host: dict[Node, Any] = {node: values[node] for node in self.nodes}
        on_host.update(zip(tensors, fetched, strict=True))
        return map_arg((self.rows, self.columns), on_host.__getitem__)


@dataclass(frozen=True)
class Gathered:
    """`x.gather(1, node)`."""

    node: Node

    @property
    def nodes(self) -> list[Node]:
        return [self.node]

    def wanted(self, values: dict[Node, Any], shape: tuple[int, int]) -> list[Tensor]:
        index = values[self.node]  # nearly always expanded along the features
        return [index[(slice(None), *(slice(None) if stride else slice(1) for stride in index.stride()[1:]))]]

    def spares_padding(self, kept: np.ndarray, fetched: list[np.ndarray], values: dict[Node, Any]) -> bool:
        columns = np.moveaxis(fetched[0], 0, -1)
        return _all_kept(kept, (np.arange(columns.shape[-1]), columns))


Read = Unless | Indexed | Gathered


def _all_kept(kept: np.ndarray, index: Any) -> bool:
    try:
        return bool(kept[index].all())
    except IndexError:  # the padded graph will raise it in its own words
        return False
