"""Give the adapters' dropout a mask that is a hash of a seed, so that `lora` can fold it into its kernels.

No dropped copy of a layer's input is then written or kept, and no mask.
"""

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ceiling_scout.optimizer.fx import nodes as fx
from ceiling_scout.optimizer.fx.effects import no_side_effects_between
from ceiling_scout.optimizer.fx.replace import inserting_for
from ceiling_scout.optimizer.passes._kernel_remedy import KernelRemedy
from ceiling_scout.optimizer.patterns.activations import is_cast
from ceiling_scout.optimizer.patterns.lora import (
    LoraSite,
    kernels_take,
    masked_input,
    match_lora,
    plain_layer,
    unflatten_adapted_layers,
)

MIN_RATE, MAX_RATE = 2**-10, 0.9  # the mask's rate is rounded to 16 bits


class LoraDropout(KernelRemedy):
    name = "lora-dropout"
    redraws = True
    enters_checkpoints = True

    @fx.adds_no_guards
    def rewrite(self, graph: GraphModule) -> None:
        unflatten_adapted_layers(graph)
        seeds: dict[str, Node] = {}  # one for each layer, so that layers stay alike
        for site in list(filter(None, map(match_lora, graph.graph.nodes))):
            if not (found := _dropout_of(site)):
                continue
            (nodes, rate), reader = found, site.up.x
            with inserting_for(reader):
                if (layer := fx.layer_of(reader)) not in seeds:
                    blank = fx.call(graph, "new_empty", site.base.x, (1,), dtype=torch.int64)
                    seeds[layer] = fx.call(graph, torch.randint_like, blank, 2**62)
                masked = fx.call(graph, masked_input, site.base.x, seeds[layer], len(seeds[layer].users), rate)
            reader.replace_input_with(nodes[-1], masked)
            for node in reversed(nodes):
                if not node.users:
                    graph.graph.erase_node(node)
            self.num_matches += 1

    def summary(self) -> str | None:
        return f"{self.num_matches} adapters' dropout keeps no mask" if self.num_matches else None


def _dropout_of(site: LoraSite) -> tuple[list[Node], float] | None:
    """The casts and the one dropout between the layer's input and its adapter's, and the rate."""
    down = plain_layer(site.up.x)
    if site.down or not down or down.bias or not kernels_take([site._replace(down=down.weight)]):
        return None
    nodes, node = list[Node](), down.x
    while node not in (site.base.x, fx.before_autocast(site.base.x)):
        if not (node.target is F.dropout or is_cast(node)) or len(node.users) > 1:
            return None
        nodes.insert(0, node)
        node = node.all_input_nodes[0]
    options = {"input": None, "p": 0.5, "training": True, "inplace": False}
    dropouts = [fx.named_arguments(node, options) for node in nodes if node.target is F.dropout]
    if len(dropouts) != 1 or dropouts[0]["inplace"] or dropouts[0]["training"] is not True:
        return None
    rate = dropouts[0]["p"]
    fits = isinstance(rate, float) and MIN_RATE <= rate <= MAX_RATE and site.base.x < site.up.x
    return (nodes, rate) if fits and no_side_effects_between(min(nodes[0], site.nodes[0]), site.up.x) else None


REMEDY = LoraDropout
