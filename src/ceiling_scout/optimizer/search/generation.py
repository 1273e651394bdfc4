"""A step that generates text takes seconds in eager mode. Where a few tokens tell as much, a search cuts it short."""

import functools
import sys
from typing import Any

from ceiling_scout.compat.transformers import ENCODING, GENERATION, Loop, LoopPatch
from ceiling_scout.optimizer.verify.run import Step

MAX_NEW_TOKENS = 8


class Shortener:
    def __init__(self, model: Any) -> None:
        self._model, self._is_possible = model, GENERATION in sys.modules and hasattr(model, "generation_config")
        self.has_cut = self._has_worked = False

    def __call__(self, step: Step) -> Step:
        return functools.partial(self._run, step) if self._is_possible else step

    def _run(self, step: Step) -> Any:
        if self._is_possible:
            patch = LoopPatch(self._cutting)
            patch.install()
            try:
                return step()
            except Exception:
                if not self.has_cut or self._has_worked:
                    raise
                self._is_possible = self.has_cut = False  # the step counts on the whole text
            finally:
                patch.remove()
                self._has_worked = True
        return step()

    def _cutting(self, loop: Loop, name: str) -> Loop:
        from transformers import MaxLengthCriteria, StoppingCriteriaList

        @functools.wraps(loop)
        def short_loop(model: Any, *args: Any, **options: Any) -> Any:
            if model is self._model and len(args) == 1:
                criteria, length = options["stopping_criteria"], args[0].shape[1] + MAX_NEW_TOKENS
                if (criteria.max_length or 0) > length:
                    options["stopping_criteria"] = StoppingCriteriaList([MaxLengthCriteria(length), *criteria])
                    self.has_cut = True
            return loop(model, *args, **options)

        return loop if name in ENCODING else short_loop
