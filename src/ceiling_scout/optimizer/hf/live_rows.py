"""Which rows of a batch the model still runs on. Those that have ended are dropped, half or more at a time."""

from collections.abc import Sequence

from ceiling_scout.kernels.runtime.device import next_power_of_two
from ceiling_scout.optimizer.hf.static_cache import rows_for

MIN_ROWS = 16  # a skinny GEMM takes as long for fewer
PATIENCE = 16  # steps. Moving the cache takes about as long as those would have saved


class LiveRows:
    def __init__(self, batch: int) -> None:
        self.rows, self._waited = list(range(batch)), 0

    def shrink(self, ended: Sequence[int], steps_left: int) -> list[int] | None:
        """Ask once a step. If it is time to drop some, the places among the present rows of those that stay."""
        if len(self.rows) <= MIN_ROWS or not ended or steps_left < PATIENCE:
            return None
        count = max(MIN_ROWS, next_power_of_two(len(ended) - sum(map(bool, ended))))
        self._waited = self._waited + 1 if 2 * count <= rows_for(len(self.rows)) else 0
        if self._waited < PATIENCE:
            return None
        places = sorted(sorted(range(len(self.rows)), key=lambda place: ended[self.rows[place]])[:count])
        self.rows, self._waited = [self.rows[place] for place in places], 0
        return places
