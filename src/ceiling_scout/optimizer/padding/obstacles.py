"""Why a model keeps its padding, and what the user can do about it."""

from ceiling_scout.optimizer.backend import Rewriter
from ceiling_scout.optimizer.tracer import calling_rewriter

LABELLED_PADDING = (
    "its loss has labels for padded positions. Set those to -100. With left padding the last of them predicts the "
    "row's first token, so set that token's label to -100 too, or pad on the right"
)
READ_PADDING = (
    "it reads padded positions, as when it takes the first token of a row padded on the left, or the last of one "
    "padded on the right. Pad on the other side, or choose the positions by the attention mask"
)
ODD_MASK = "its batches have an empty row, holes inside a window, or a mask that varlen attention cannot express"
_READ_OUTSIDE = (
    "its padded outputs are read outside the model. If they are masked out there, pass --allow padding "
    "(allow='padding'), which makes them zeros"
)
_GRAPH_BREAK = (
    "a graph break splits the model, and padded tensors cross it. Remove the break, which TORCH_LOGS=graph_breaks "
    "shows. Or, if the padding is masked out later, pass --allow padding (allow='padding'), which makes them zeros"
)


class Obstacles:
    """Of all the graphs of one model."""

    def __init__(self) -> None:
        self.of_graph: str | None = None
        self.of_batch: str | None = None
        self._of_outputs: str | None = None
        self._watched: tuple[Rewriter, int] | None = None  # with its count of graph runs, until the model's call ends

    def note_read_outputs(self) -> None:
        """The running graph's padded outputs are read, or bound to be. By whom shows when the model's call ends."""
        if self._of_outputs is None:
            self._of_outputs = _READ_OUTSIDE
            if rewriter := calling_rewriter():
                self._watched = rewriter, rewriter.runs

    def end_call(self) -> None:
        watched, self._watched = self._watched, None
        if watched and watched[0].runs > watched[1]:
            self._of_outputs = _GRAPH_BREAK

    def reason(self) -> str | None:
        return self._of_outputs or self.of_batch or self.of_graph
