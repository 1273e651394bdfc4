"""Tell the step detector of each request: an outermost call of `generate`, of a diffusion pipeline, or of a model on
a worker thread."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from ceiling_scout.compat.transformers import REQUEST_ENTRIES, wrap_for_good
from ceiling_scout.record.script.filters import ops_are_intercepted
from ceiling_scout.record.script.imports import after_import
from ceiling_scout.record.script.step_detector import StepDetector


class Requests(threading.local):
    depth = 0  # 1 in a request, 2 in a call of a model within it
    is_serving = False

    def __init__(self, detector: StepDetector) -> None:
        self._detector = detector

    def watch(self) -> None:
        for entry in REQUEST_ENTRIES:
            after_import(entry[0], functools.partial(wrap_for_good, *entry, self._watched))

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.depth > 1:
            return function(*args, **kwargs)
        self._detector.see_call_in_request()
        self.depth = 2
        try:
            return function(*args, **kwargs)
        finally:
            self.depth = 1

    def serve(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._detector.begin_worker_call()
        self.is_serving = True
        try:
            return function(*args, **kwargs)
        finally:
            self.is_serving = False
            self._detector.end_request()

    def _watched(self, plain: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(plain)
        def request(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self.depth or ops_are_intercepted():
                return plain(*args, **kwargs)
            self._detector.begin_request()
            self.depth = 1
            try:
                return plain(*args, **kwargs)
            finally:
                self.depth = 0
                self._detector.end_request()

        return request
