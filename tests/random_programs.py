"""Draw random programs, run each on a model under a plan and on its eager twin, and compare all that they observe.

python tests/random_programs.py FIRST_SEED SEEDS     # each seed is one model, one plan and 25 programs
"""

import copy
import json
import random
import sys
import threading
import warnings
from collections import Counter
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from mixtures import Routed
from small_models import DEVICE, decoder
from torch import nn
from torch.utils.checkpoint import checkpoint

from ceiling_scout.optimizer.install import RemediedForward, install
from ceiling_scout.optimizer.pipeline import known_remedies, make_remedies

PROGRAMS_A_SEED = 25
NO_EXACT_ROUTE = "must recompute the model's forward pass", "a weight has been written to since the call"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.LayerNorm(32), nn.RMSNorm(32, 1e-5)
        self.query, self.key, self.value, self.gate, self.up, self.down = (nn.Linear(32, 32) for _ in range(6))

    def forward(self, x):
        y = self.first(x)
        query, key, value = (
            each(y).unflatten(-1, (2, 16)).transpose(1, 2) for each in (self.query, self.key, self.value)
        )
        x = x + ((query @ key.transpose(-1, -2) / 4).softmax(-1) @ value).transpose(1, 2).flatten(2)
        y = self.second(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


class Transformer(nn.Module):
    def __init__(self, checkpoints):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(24, 32), nn.ModuleList(Block() for _ in range(2))
        self.head, self.side, self.checkpoints = nn.Linear(32, 24), nn.Linear(32, 3), checkpoints

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        logits = self.head(x)
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten()), logits, x, self.side(x[:, 0])

    def draw(self, size):
        return (torch.randint(24, (2 + size, 20 + 3 * size), device=DEVICE),)


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        layers = (
            each
            for _ in range(5)
            for each in (nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.SiLU(True))
        )
        self.blocks, self.head, self.side = nn.Sequential(*layers), nn.Linear(8, 5), nn.Linear(8, 3)

    def forward(self, x):
        features = self.blocks(x) + x
        pooled = features.mean((2, 3))
        return self.head(pooled), self.side(pooled), features

    def draw(self, size):
        return (torch.randn(3 + size, 8, 6, 6, device=DEVICE),)


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = decoder(dtype=torch.float32, num_hidden_layers=1)

    blocks = property(lambda self: self.lm.model.layers)

    def forward(self, ids, mask):
        output = self.lm(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))
        return output.loss, output.logits

    def draw(self, size):
        lengths = torch.randint(3, 20 + 5 * size, (3, 1), device=DEVICE)
        mask = (torch.arange(21 + 5 * size, device=DEVICE) < lengths).long()
        return torch.randint(1, 100, mask.shape, device=DEVICE) * mask, mask


class Adapter(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.frozen = nn.Linear(inputs, outputs)
        self.down, self.up = nn.Linear(inputs, 8, bias=False), nn.Linear(8, outputs, bias=False)

    def forward(self, x):
        return self.frozen(x) + self.up(self.down(x)) * 2


class MixedPrecision(Transformer):
    """Under autocast: adapters on frozen layers, a wide frozen MLP, and a head that is the embedding table."""

    tolerance, uses_adam = (2e-2, 2e-3), True  # a key's bias has only roundings for a gradient

    def __init__(self, checkpoints):
        super().__init__(checkpoints)
        for name in ("query", "value", "gate", "up", "down"):
            setattr(self.blocks[1], name, Adapter(32, 32))
        self.blocks[0].down = nn.Sequential(nn.Linear(32, 2048), nn.Tanh(), nn.Linear(2048, 32))
        self.blocks[0].frozen, self.head.weight = self.blocks[0].down[0], self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.2)

    def __call__(self, *args):
        with torch.autocast(DEVICE, torch.float16):
            return super().__call__(*args)


class Mixture(Transformer):
    uses_adam = True

    def __init__(self):
        super().__init__(False)
        self.blocks[1].down = Routed(32)


MODELS = [lambda: Transformer(False), ConvNet, lambda: Transformer(True), lambda: Transformer(False), Padded]
MODELS += [lambda: MixedPrecision(False), Mixture, lambda: MixedPrecision(True)]
ON_ANY_DEVICE = {"cuda-graph", "lora", "float32-gradients"}  # though only a GPU gains from them


def scaled(module, args, output):
    return output * 0.5


class Player:
    """One side. Each action takes its choices from `chance`, which both sides seed alike, and returns what it saw."""

    def __init__(self, model):
        self.model, self.start = model, copy.deepcopy(model.state_dict())
        self.aliases = model.state_dict()
        self.hooks, self.kept = ExitStack(), []
        if hasattr(model, "uses_adam"):  # with a small epsilon, roundings would decide the steps
            self.optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1.0)
        else:
            self.optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.5)
        self.reset()

    def reset(self):
        self.hooks.close()
        self.model.train().requires_grad_().zero_grad()
        self.model.load_state_dict(self.start)
        for module in (module for module in self.model.modules() if hasattr(module, "frozen")):
            module.frozen.requires_grad_(False)
        self.optimizer.state.clear()
        self.pending = []

    def _batch(self, chance):
        return self.model.draw(chance.choice([0, 0, 0, 1, 2]))

    def _loss(self, chance, outputs):
        outputs = [each for each in outputs if each.requires_grad]
        return sum(each.square().mean() for each in chance.sample(outputs, chance.randint(1, min(2, len(outputs)))))

    def _weights(self):
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    def usual_step(self, chance):
        outputs = self.model(*self._batch(chance))
        outputs[0].square().mean().backward()
        return outputs[0]

    def forward(self, chance):
        self.pending.append([*self.model(*self._batch(chance)), *self.kept[-1:]])
        self.kept.clear()
        return self.pending[-1][0]

    def evaluate(self, chance):
        batch = self._batch(chance)
        with chance.choice([torch.no_grad, torch.no_grad, torch.inference_mode])():
            return self.model(*batch)

    def evaluate_on_a_thread(self, chance):
        batch, found = self._batch(chance), []
        thread = threading.Thread(target=torch.no_grad()(lambda: found.extend(self.model(*batch))))
        thread.start(), thread.join()
        return found

    def _outputs(self, chance):
        if not self.pending:
            self.forward(chance)
        return self.pending.pop(chance.randrange(len(self.pending)))

    def backward(self, chance):
        self._loss(chance, outputs := self._outputs(chance)).backward(retain_graph=(keeps := chance.random() < 0.5))
        self.pending += [outputs] * keeps

    def watch_an_intermediate(self, chance):
        outputs = self._outputs(chance)
        watched, loss = chance.choice(outputs), outputs[0].square().mean()
        if chance.random() < 0.5:
            watched.register_hook(lambda grad: grad * 2)
        watched.retain_grad()
        loss.backward()
        return watched.grad

    def take_gradients(self, chance):
        outputs = self._outputs(chance)
        inputs = [*chance.sample(outputs, chance.randint(0, 2)), chance.choice(self._weights())]
        return torch.autograd.grad(self._loss(chance, outputs), inputs, allow_unused=True)

    def penalize_gradients(self, chance):
        grads = torch.autograd.grad(self._outputs(chance)[0].square().mean(), self._weights()[:3], create_graph=True)
        sum(grad.square().mean() for grad in grads).backward()

    def update(self, chance):
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=chance.random() < 0.8)
        self.pending.clear()

    def clip_and_update(self, chance):
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), chance.choice([0.1, 1e3]))
        if chance.random() < 0.3:
            self.usual_step(chance)
        self.optimizer.step()
        self.pending.clear()
        return norm

    def write_a_weight(self, chance):
        name, weight = chance.choice(list(self.model.named_parameters()))
        self.pending.clear()
        if (way := chance.randrange(3)) == 0:
            weight.data.mul_(0.9)
        elif way == 1:
            self.aliases[name].add_(0.01)
        else:
            weight.data = weight.data * 1.1
            self.aliases = self.model.state_dict()

    def switch_mode(self, chance):
        self.model.train(not self.model.training)

    def freeze(self, chance):
        self.pending.clear()
        list(self.model.parameters())[-1].requires_grad_(False)

    def call_a_copy(self, chance):
        twin = copy.deepcopy(self.model)
        nn.init.zeros_(next(twin.parameters()))
        return twin(*self._batch(chance))

    def add_a_hook(self, chance):
        if (kind := chance.randrange(4)) == 0:
            self.hooks.enter_context(self.model.blocks[0].register_forward_hook(scaled))
        elif kind == 1:
            self.hooks.enter_context(self.model.blocks[0].register_forward_hook(self._keep))
        else:
            self.hooks.enter_context(chance.choice(self._weights()).register_hook(lambda grad: grad * 0.5))

    def _keep(self, module, args, output):
        if torch.is_grad_enabled():
            self.kept[:] = [output]

    def observed(self, action, seed):
        torch.manual_seed(seed)
        self.kept.clear()
        seen = getattr(self, action)(random.Random(seed))
        seen = [
            each if each is None else each.detach() + 0 for each in (seen if isinstance(seen, list | tuple) else [seen])
        ]
        return seen, {name: weight.grad for name, weight in self.model.named_parameters()}, self.model.state_dict()


ACTIONS = ["usual_step"] * 8 + ["forward", "backward", "evaluate", "update", "clip_and_update"] * 2
ACTIONS += ["evaluate_on_a_thread", "watch_an_intermediate", "take_gradients", "penalize_gradients", "write_a_weight"]
ACTIONS += ["switch_mode", "freeze", "call_a_copy", "add_a_hook"]


def pairs_in(found, expected, where):
    if isinstance(expected, dict | list | tuple):
        assert len(found) == len(expected), where
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            yield from pairs_in(found[key], expected[key], f"{where}[{key}]")
    elif expected is None or found is None:
        assert found is expected, f"{where} is None on one side only"
    else:
        assert found.shape == expected.shape, where
        yield found.to(DEVICE, torch.float32), expected.to(DEVICE, torch.float32), where


def assert_same(found, expected, where, tolerance):
    """With one wait for the GPU."""
    ours, theirs, names = zip(*pairs_in(found, expected, where), strict=True)
    with torch.no_grad():
        norms = torch.stack(torch._foreach_norm([*torch._foreach_sub(ours, theirs), *theirs])).view(2, -1).tolist()
    for name, error, size in zip(names, *norms, strict=True):
        assert error <= tolerance[0] * size + tolerance[1], f"{name} errs by {error:.2g} in {size:.2g}"


def play(seed, programs=PROGRAMS_A_SEED):
    """Returns counts of what happened. Raises at the first difference."""
    chance, counts = random.Random(seed), Counter()
    torch.manual_seed(seed)
    model = MODELS[seed % len(MODELS)]().to(DEVICE)
    ours, eager = Player(model), Player(copy.deepcopy(model))
    remedies = make_remedies(known_remedies(), model, ours.optimizer)
    usable = {each.name for each in remedies if not (each.precision or each.unsupported_reason())} | ON_ANY_DEVICE
    names = {name for name in known_remedies() if chance.random() < 0.8} & usable - {"torch-compile"}
    names |= {"torch-compile"} if seed % (len(MODELS) + 1) == 0 else set()
    forward = RemediedForward(model, names, strict=True, optimizer=ours.optimizer)
    undo, acted, tolerance = install(model, forward), set(), getattr(model, "tolerance", (2e-3, 2e-5))
    for program in range(programs):
        actions = chance.choices(ACTIONS, k=chance.randint(6, 12))
        for place, action in enumerate(actions):
            own_seed = chance.getrandbits(31)
            try:
                expected = eager.observed(action, own_seed)
            except (RuntimeError, ValueError):
                counts["ended where eager raises"] += 1
                break
            where = f"seed {seed} {sorted(names)}, program {program} {actions[: place + 1]}: "
            try:
                assert_same(ours.observed(action, own_seed), expected, where, tolerance)
            except RuntimeError as error:
                if not any(words in str(error) for words in NO_EXACT_ROUTE):
                    raise AssertionError(where) from error
                counts["refused"] += 1
                break
            counts["actions"] += 1
        active = {remedy.name for remedy in forward.remedies if remedy.summary()}
        counts.update(["programs", *(f"programs with {name}" for name in active)])
        acted |= active
        ours.reset(), eager.reset()
    undo()
    assert acted, f"seed {seed}: no remedy acted"
    return counts


if __name__ == "__main__":
    import traceback

    warnings.simplefilter("ignore")
    torch.backends.cudnn.allow_tf32 = False
    if DEVICE == "cpu":
        import pytest
        from imitated_graphs import imitate_graphs
        from rewriting import without_code_generation

        imitate_graphs(patch := pytest.MonkeyPatch()), without_code_generation(patch)
    first, count = map(int, sys.argv[1:])
    failed = False
    for each in range(first, first + count):
        try:
            print(json.dumps({"seed": each, **play(each)}), flush=True)
        except Exception:
            failed = True
            print(json.dumps({"seed": each, "failed": 1}), traceback.format_exc()[-3500:], sep="\n", flush=True)
    sys.exit(failed)
