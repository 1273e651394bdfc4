"""In inference, run long attention that has no mask as our kernel, whose softmax costs less than the library's."""

from torch import Tensor
from torch.fx import GraphModule, Node

from ceiling_scout.kernels.ops.unmasked_attention import op
from ceiling_scout.kernels.runtime.device import can_launch, is_hopper, num_sms
from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.layout import writable
from ceiling_scout.optimizer.fx.needless_copies import merges_its_heads
from ceiling_scout.optimizer.fx.ops import graph_op
from ceiling_scout.optimizer.fx.replace import inserting_for, substitute
from ceiling_scout.optimizer.padding.sdpa import arguments_of, attention_calls
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.patterns.attention import heads_line_up
from ceiling_scout.optimizer.remedy import model_device


@graph_op
def attend_to_all(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    return writable(op.unmasked_attention(q, k, v, scale))


class UnmaskedAttention(KernelRemedy):
    name = "unmasked-attention"

    def unsupported_reason(self) -> str | None:
        return super().unsupported_reason() or (
            None if is_hopper(model_device(self.model)) else "it needs a Hopper GPU"
        )

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        for node in attention_calls(graph.graph):
            q, k, v, mask, dropout, causal, scale, _ = arguments_of(node).values()
            is_plain = mask is None and not dropout and causal is False and not isinstance(scale, Node)
            if is_plain and _takes_our_layout(node) and _kernel_wins(q, k, v):
                with inserting_for(node):
                    ours = fx.call(graph, attend_to_all, q, k, v, scale)
                if merges_its_heads(node):
                    ours.meta["example_value"] = fx.example(node)  # the examples of its views share that memory
                    node.replace_all_uses_with(ours)
                else:
                    substitute(node, ours)
                fx.remove([node])
                self.num_matches += 1

    def summary(self) -> str | None:
        return f"our attention kernel for no mask runs in {self.num_matches} places" if self.num_matches else None


def _takes_our_layout(attention: Node) -> bool:
    """In inference. A copy of the result would cost more than the kernel gains."""
    result = fx.example(attention)
    if _is_trained(attention) or result.ndim != 4:
        return False
    return merges_its_heads(attention) or result.transpose(1, 2).is_contiguous()


def _is_trained(node: Node) -> bool:
    """Or a copy of it is, by a later write. Ours would be a view made under `no_grad`, which refuses such a write."""
    copies = (
        user for user in node.users if fx.op_name(user) in ("transpose", "permute", "reshape", "flatten", "contiguous")
    )
    return fx.example(node).requires_grad or any(map(_is_trained, copies))


def _kernel_wins(q: Node, k: Node, v: Node) -> bool:
    """At the sizes that were traced."""
    if not (
        all(fx.is_float_tensor(each) and can_launch(fx.example(each)) for each in (q, k, v)) and heads_line_up(q, k, v)
    ):
        return False
    queries, keys = fx.example(q), fx.size_hint(fx.example(k).shape[2])
    return op.kernel_wins(list(map(fx.size_hint, queries.shape)), keys, queries.dtype, num_sms(queries.device))


REMEDY = UnmaskedAttention
