"""Run the short causal convolution before a scan as one kernel of ours, with its SiLU and its state's update."""

from ceiling_scout.optimizer.passes._whole_call_remedy import WholeCallRemedy


class CausalConv(WholeCallRemedy):
    name = "causal-conv"

    def summary(self) -> str | None:
        return f"our causal convolution runs in {self.num_matches} places" if self.num_matches else None


REMEDY = CausalConv
