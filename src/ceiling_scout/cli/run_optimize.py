"""`run --optimize` and `run --plan`. Whatever goes wrong on our side, the script goes on as it was written."""

import os
import shlex
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from ceiling_scout import api
from ceiling_scout.cli.options import save_html
from ceiling_scout.cli.run_ranks import on_all_ranks
from ceiling_scout.record.script.imports import after_import
from ceiling_scout.record.script.interpreter import Script, Stopper, unwind_on_sigterm, wait_for_workers
from ceiling_scout.record.script.ranks import Meeting, rank_and_world_size
from ceiling_scout.render.plan import print_plan
from ceiling_scout.schema import stored
from ceiling_scout.schema.plan import PLAN_SCHEMA, PlanRecord
from ceiling_scout.utils.errors import ScoutError
from ceiling_scout.utils.text import progress
from ceiling_scout.utils.user_code import describe_failure

if TYPE_CHECKING:
    import torch

    from ceiling_scout.record.script.find_model import FoundStep


@dataclass
class OptimizingRun:
    script: Script
    stdout: TextIO
    as_json: bool
    verbose: bool = False
    has_plan: bool = False
    has_failed: bool = False
    meeting: Meeting | None = None  # of the ranks of a search, if there are several
    stopper: Stopper = field(default_factory=Stopper)

    def optimize(
        self, *, skip: int, allow: list[str], budget_s: float, out: Path, html: Path | None, exit_after: bool
    ) -> int:
        api.check_search_settings(allow, budget_s)
        self.meeting = Meeting() if rank_and_world_size()[1] > 1 else None
        shown = out.relative_to(Path.cwd()) if out.is_relative_to(Path.cwd()) else out
        # The arguments themselves may hold a token.
        script = (
            "-m " * self.script.is_module + shlex.quote(self.script.target) + " YOUR_ARGS" * bool(self.script.arguments)
        )

        def search(found: "FoundStep") -> api.Plan:
            progress(f"Optimizing the script's {type(found.model).__name__}. It then goes on where it stopped.")
            plan = api.search(found.model, found.step, found.optimizer, allow, budget_s, batches=found.calls)
            plan.notes.append(found.note)
            stored.save(plan, out)
            save_html(html, plan)
            return plan

        def show(plan: PlanRecord) -> None:
            if self.as_json:
                self.stdout.write(stored.to_json(plan))
            else:
                option = f"--plan {shlex.quote(str(shown))} " if plan.remedies else ""
                print_plan(
                    plan, next_command=f"ceiling-scout run {option}{script}", verbose=self.verbose, file=self.stdout
                )
            self.stdout.flush()

        def tune(found: "FoundStep") -> None:
            plan = on_all_ranks(self.meeting, found, search) if self.meeting else search(found)
            self._got_a_plan()
            if not self.meeting or self.meeting.rank == 0:
                show(plan)
            if exit_after:
                self.stopper.stop()

        def watch() -> None:
            from ceiling_scout.record.script.find_model import StepFinder

            StepFinder(skip, tune, self._fail)

        if exit_after:
            unwind_on_sigterm()
        return self._run(
            watch,
            f"Ceiling Scout saw no model take more than {max(skip, 1)} steps, so it optimized nothing. "
            "Lower --skip, or call ceiling_scout.optimize(model, step) in the script.",
        )

    def follow(self, path: Path) -> int:
        record = stored.load(path, PlanRecord, schema=PLAN_SCHEMA, noun="plan")
        needs_optimizer = any(remedy.name == "fused-optimizer" for remedy in record.remedies)
        passed_over: set[torch.nn.Module] = set()

        def watch() -> None:
            import torch

            from ceiling_scout.record.script.model_hooks import ModelHooks, optimizer_of

            def enter(model: torch.nn.Module, *_: Any) -> None:
                if model in passed_over or (
                    needs_optimizer and not torch.is_grad_enabled() and not optimizer_of(model)
                ):
                    return  # a first validation can come before the optimizer is made
                passed_over.add(model)
                # Wrappers count too, so that they are refused with their reason. FSDP puts a prefix on the name.
                if any(type(module).__name__.endswith(record.model.name) for module in model.modules()):
                    with hooks.traffic.alone_with(model):
                        self._apply(model, record, optimizer_of(model))
                if self.has_plan:
                    hooks.close()

            hooks = ModelHooks(enter, self._fail)
            hooks.patches.callback(passed_over.clear)

        fitting = f"trained no {record.model.name}" if needs_optimizer else f"called no {record.model.name}"
        return self._run(watch, f"The script {fitting} that {path} fits. Run it with --optimize, in one process.")

    def _apply(self, model: "torch.nn.Module", record: PlanRecord, optimizer: "torch.optim.Optimizer | None") -> None:
        from ceiling_scout.optimizer.install import plan_of

        try:
            with warnings.catch_warnings(record=True) as cautions:
                warnings.simplefilter("always", UserWarning)
                api.apply(model, record, optimizer)
        except ScoutError as refusal:  # another of the script's models may yet be the plan's
            progress(f"The plan was not applied. {refusal}")
            return
        self._got_a_plan()
        if rank_and_world_size()[0] == 0:
            forward = next(filter(None, map(plan_of, model.modules())), None)  # it may lie within wrappers
            names = ", ".join(remedy.name for remedy in forward.remedies) if forward else "no remedy"
            progress(f"Applied the plan to {record.model.name}: {names}.")
            for caution in cautions:
                progress(str(caution.message))
            if self.as_json:
                self.stdout.write(stored.to_json(record))
                self.stdout.flush()

    def _got_a_plan(self) -> None:
        from ceiling_scout.record.script.token_tensors import speed_up_tokenizers

        self.has_plan = True
        speed_up_tokenizers()

    def _run(self, watch: Callable[[], None], if_no_plan: str) -> int:
        process = os.getpid()
        after_import("torch", watch)
        exit_code = self.script.run(marks_loops=False)
        if not (exit_code or self.has_plan or self.has_failed) and os.getpid() == process:
            exit_code = wait_for_workers()
        if (exit_code := self.stopper.settled(exit_code)) or os.getpid() != process:
            return exit_code
        if not self.has_plan and not self.has_failed:
            self._give_up(if_no_plan)
        # torchrun answers one rank's failure by killing the others, which may still be saving their work.
        return 0 if (self.has_plan and not self.has_failed) or rank_and_world_size()[1] > 1 else 2

    def _fail(self, error: Exception) -> None:
        self.has_failed = True
        reason = error if isinstance(error, ScoutError) else describe_failure(error)
        where = f" on rank {self.meeting.rank}" if self.meeting else ""
        self._give_up(f"Ceiling Scout stopped{where}, and the script goes on: {reason}")

    def _give_up(self, message: str) -> None:
        if not self.meeting or self.meeting.leave():
            progress(message)
