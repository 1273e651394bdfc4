"""The nodes that use a tensor's memory as the graph runs, which are more than tracing shows."""

from torch.fx import Node

from ceiling_scout.optimizer.fx import nodes as fx


def aliases_of(tensor: Node) -> set[Node]:
    """With itself. `.data` counts its writes apart, and a plain `torch.compile` traces an idle dropout as a copy."""
    found, waiting = set[Node](), [(tensor, fx.example(tensor))]
    while waiting:
        node, memory = waiting.pop()
        found.add(node)
        for user in node.users.keys() - found:
            if fx.is_idle_dropout(user):
                waiting.append((user, fx.example(user)))
            elif fx.share_memory(fx.example(user), memory):
                waiting.append((user, memory))
    return found
