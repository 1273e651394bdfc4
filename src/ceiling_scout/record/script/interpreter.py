"""Stand in for `python SCRIPT ARGS` or `python -m MODULE ARGS`."""

import ast
import builtins
import importlib.machinery
import importlib.util
import os
import re
import runpy
import signal
import sys
import threading
import time
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ceiling_scout.record.kineto.foreign import SAVED_RESULT
from ceiling_scout.record.script import loops
from ceiling_scout.utils.errors import ScoutError
from ceiling_scout.utils.runtime import after_fork

_RECORDINGS = (".json", ".gz", ".sqlite", ".nsys-rep", ".csv")


@dataclass(frozen=True)
class Script:
    target: str
    arguments: list[str]
    is_module: bool = False

    def check(self) -> None:
        if self.is_module:
            _import_first_from(Path.cwd())
            if self.target.startswith(".") or importlib.util.find_spec(self.target.partition(".")[0]) is None:
                raise ScoutError(f"There is no module {self.target}. Check the name.")
        elif re.fullmatch(r"python[\d.]*(exe)?", Path(self.target).name):
            raise ScoutError(f"{self.target} is no script. Leave out `python`: this command replaces it.")
        elif not Path(self.target).is_file():
            raise ScoutError(f"There is no script {self.target}. Check the path.")
        elif self.target.lower().endswith(_RECORDINGS):
            with Path(self.target).open("rb") as file:
                command = "view" if re.match(SAVED_RESULT, file.read(64)) else "trace"
            raise ScoutError(f"{self.target} is no script. To read it: ceiling-scout {command} {self.target}")

    def run(self, marks_loops: bool = True) -> int:
        """The exit code that Python would give. A traceback is printed as Python would print it."""
        sys.argv = [self.target, *self.arguments]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        try:
            if self.is_module:
                runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]  # what `python -m` calls
            else:
                _run_file(Path(self.target).absolute(), main, marks_loops)
        except SystemExit as leaving:
            if leaving.code is None or isinstance(leaving.code, int):
                return leaving.code or 0
            print(leaving.code, file=sys.stderr)
            return 1
        except BaseException as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename in (__file__, ast.__file__):
                frames = frames.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        return 0


def _run_file(path: Path, main: types.ModuleType, marks_loops: bool) -> None:
    loader = importlib.machinery.SourceFileLoader("__main__", str(path))
    vars(main).update(loops.GLOBALS, __file__=str(path), __cached__=None, __loader__=loader)
    _import_first_from(path.resolve().parent)
    tree = ast.parse(path.read_bytes(), str(path))
    tree = loops.with_marked_loops(tree) if marks_loops else tree
    exec(compile(tree, str(path), "exec", dont_inherit=True), vars(main))


def _import_first_from(folder: Path) -> None:
    if not sys.flags.safe_path:  # else the first entry is not the one that Python added for us
        sys.path[0] = str(folder)


class Stopper:
    """Ends the script, from any of its threads. Needs `unwind_on_sigterm`."""

    def __init__(self) -> None:
        self._threads: list[int] = []

    def stop(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # else only this thread would end
            self._threads.append(threading.get_ident())
            os.kill(os.getpid(), signal.SIGTERM)
        sys.exit(0)

    def settled(self, exit_code: int) -> int:
        """The script's exit code, once the thread that stopped it is out of torch."""
        for ident in self._threads:
            _wait_for_thread(ident)
        return 0 if self._threads and exit_code == 128 + signal.SIGTERM else exit_code


def wait_for_workers() -> int:
    """As Python does next: a script may start its server on a thread, and end. Returns an exit code."""
    try:
        if any(not thread.daemon for thread in threading.enumerate() if thread is not threading.current_thread()):
            threading._shutdown()  # type: ignore[attr-defined]  # a plain join would wait for a pool's idle threads
    except SystemExit as leaving:
        return int(leaving.code or 0)
    return 0


def _wait_for_thread(ident: int, limit_s: float = 5.0) -> None:
    """After an interrupted `join`, Python 3.11 takes the thread for finished, and aborts if it is still in torch."""
    deadline_s = time.monotonic() + limit_s  # a pool's thread stays, but is joined at exit
    while ident in sys._current_frames() and time.monotonic() < deadline_s:
        time.sleep(0.01)


def unwind_on_sigterm() -> Callable[[], None]:
    """So that a scheduler's stop request leaves time for a report. Returns the way back to dying at once."""

    def unwind(number: int, _: object) -> None:
        sys.exit(128 + number)

    def undo() -> None:
        if signal.getsignal(signal.SIGTERM) is unwind and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, unwind)
        after_fork(undo)
    return undo
