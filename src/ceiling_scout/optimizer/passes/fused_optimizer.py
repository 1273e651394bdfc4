"""Update the weights in one pass over memory, and with little work on the host."""

from contextlib import AbstractContextManager, nullcontext

from ceiling_scout.compat.patches import current
from ceiling_scout.compat.torch import require_symbols
from ceiling_scout.optimizer.remedy import Remedy
from ceiling_scout.optimizer.runtime.clipping import scale_now
from ceiling_scout.optimizer.runtime.fused_optim import FusedUpdates, can_fuse, plain_class, unwrapped
from ceiling_scout.optimizer.verify.optim import update_fault
from ceiling_scout.utils.user_code import describe_failure


class FusedOptimizer(Remedy):
    name = "fused-optimizer"
    unfit_for_fsdp = "it does not update sharded weights"

    _updates: FusedUpdates | None = None

    def unsupported_reason(self) -> str | None:
        if self.optimizer is None:
            return "no optimizer was passed"
        optimizer = unwrapped(self.optimizer)
        if (cls := plain_class(optimizer)) is None:
            return f"there is no fused update for {type(optimizer).__name__}"
        if not any(can_fuse(group, cls) for group in optimizer.param_groups):
            return "the optimizer is already fused, or is set up for capture or differentiation"
        try:
            return update_fault(optimizer, cls)
        except Exception as error:  # such as a kernel that this device lacks
            return f"it failed with {describe_failure(error)}"

    def while_installed(self) -> AbstractContextManager[object]:
        if self._updates is None and self.optimizer and (cls := plain_class(optimizer := unwrapped(self.optimizer))):
            self._updates = FusedUpdates(optimizer, cls)
        return self._updates.installed() if self._updates else nullcontext()

    def around_call(self) -> AbstractContextManager[object]:
        scale_now()  # a weight whose gradient waits has another class, which would need a trace of its own
        return nullcontext()

    def summary(self) -> str | None:
        if self._updates and self._updates.has_updated:
            return f"{type(self._updates.owner).__name__} updates the weights in one pass"
        return None


require_symbols("fused_adam", "fused_adamw", "foreach_mul_", "storage_address", "storage_use_count")
for patch in (
    "total_norm",
    "scale_gradients",
    "run_backward",
    "optimizer_zero_grad",
    "module_zero_grad",
    "parameter_new",
):
    current(patch)
REMEDY = FusedOptimizer
