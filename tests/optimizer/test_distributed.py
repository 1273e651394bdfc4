"""Plans under DDP and FSDP2, against eager under the same wrapper. Run as a script, this file is one of the ranks."""

import copy
import functools
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
import torch
import torch.distributed as dist
from padded_batches import texts
from small_models import DEVICE, VOCABULARY, decoder, tokens
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DataParallel, DistributedDataParallel

import ceiling_scout as cs
from ceiling_scout.optimizer.install import plan_of
from ceiling_scout.optimizer.pipeline import known_remedies
from ceiling_scout.optimizer.plan import identify
from ceiling_scout.optimizer.runtime.lazy_logits import LazyLogits
from ceiling_scout.optimizer.search.isolation import isolated
from ceiling_scout.schema.plan import PlanRecord

REWRITES = ["fused-norm", "merged-projections", "gated-act", "fused-loss"]
CLOSE = {"atol": 5e-2, "rtol": 5e-2} if DEVICE == "cuda" else {"atol": 1e-5, "rtol": 1e-4}


class Block(torch.nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Tiny(torch.nn.Module):
    """Quick to compile. Its loss comes with the logits, as a transformers model's does."""

    def __init__(self, layers):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(VOCABULARY, 32), torch.nn.Linear(32, VOCABULARY)
        self.layers = torch.nn.ModuleList(Block(torch.nn.Linear(32, 32), torch.nn.Tanh()) for _ in range(4 * layers))

    def forward(self, ids, labels):
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x)
        logits = self.head(x)
        return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten()), "logits": logits}


def llama(layers):
    model = decoder(dtype=torch.float32, num_hidden_layers=layers)
    model.model.layers[-1].input_layernorm.variance_epsilon = 0.1  # one layer's trace must not serve another
    return model


def plan_for(model, names):
    numbers = dict.fromkeys(["before_us", "after_us", "spread_us", "speedup", "error", "eager_error", "search_s"], 1)
    remedies = [{"name": name, "change": "", "gain": None, "error": 0} for name in names]
    rest = {"device": "", "versions": {}, "reference_dtype": "", "rejected": [], "notes": []}
    identity = msgspec.to_builtins(identify(model))
    return msgspec.convert({"model": identity, "remedies": remedies} | numbers | rest, PlanRecord)


def mesh():
    return dist.init_device_mesh(DEVICE, (dist.get_world_size(),))


def ddp(model):
    return DistributedDataParallel(model, bucket_cap_mb=0.05, gradient_as_bucket_view=True)


def compiled_ddp(model):
    return torch.compile(ddp(model), backend="eager")


def fsdp_root(model):
    return fully_shard(model, mesh=mesh(), reshard_after_forward=True)


def fsdp_layers(model):
    for layer in getattr(model, "model", model).layers:
        fully_shard(layer, mesh=mesh())
    return fully_shard(model, mesh=mesh())


def trained(wrap, names=(), apply_first=False, steps=2, make=llama):
    """The losses, what training added to the weights, the remedies that acted, and the warnings."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    model = make(2 if wrap is fsdp_layers else 1).to(DEVICE).train()
    start, plan, losses = [weight.detach().clone() for weight in model.parameters()], plan_for(model, names), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        applied = cs.apply(model, plan) if apply_first else None
        net = wrap(model)
        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
        applied = applied or cs.apply(net, plan, optimizer)
        torch.manual_seed(dist.get_rank())
        for _ in range(steps):
            ids = tokens(2, 3)
            (loss := net(ids, labels=ids)["loss"]).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    acted = {remedy.name for remedy in plan_of(model).remedies if remedy.summary()} if names else set()
    applied.undo()
    assert plan_of(model) is None
    weights = [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]
    changes = torch.cat([(weight.detach() - before).flatten() for weight, before in zip(weights, start, strict=True)])
    return losses, changes, acted, " ".join(str(each.message) for each in caught)


eagerly_trained = functools.cache(trained)


def compared_with_eager(wrap, names, apply_first=False, steps=2, make=llama):
    want_losses, want, _, _ = eagerly_trained(ddp if wrap is compiled_ddp else wrap, steps=steps, make=make)
    losses, changes, acted, said = trained(wrap, names, apply_first, steps, make)
    assert losses == pytest.approx(want_losses, rel=1e-3 if DEVICE == "cuda" else 1e-5), (wrap, said)
    assert (changes - want).norm() < (1e-2 if DEVICE == "cuda" else 1e-4) * want.norm(), (wrap, said)
    assert "A backward pass runs" not in said and "failed" not in said, (wrap, said)
    return acted, said


def as_a_rank():
    known_remedies()["merged-projections"].needs_gpu = False
    for wrap, apply_first in [(fsdp_root, True), (fsdp_layers, False), (ddp, False)]:
        acted, said = compared_with_eager(wrap, [*REWRITES, "fused-optimizer"], apply_first)
        assert acted == {*REWRITES, *["fused-optimizer"] * (wrap is ddp)}, (wrap, acted, said)
        assert "other sizes" not in said
    for wrap, apply_first in [(fsdp_root, False), (fsdp_layers, True), (ddp, True), (compiled_ddp, False)]:
        assert compared_with_eager(wrap, ["merged-projections"], apply_first)[0] == {"merged-projections"}


@pytest.mark.skipif(DEVICE == "cuda", reason="two ranks cannot share a GPU")
def test_two_ranks_train_as_eager_does_in_either_order(tmp_path):
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths}
    ranks = [subprocess.Popen([sys.executable, __file__, tmp_path / "store", rank], env=environment) for rank in "01"]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.gpu
def test_cuda_graphs_and_inductor_with_nccl(one_rank):
    names = ["torch-compile", "cuda-graph"]
    acted, said = compared_with_eager(ddp, names, steps=7, make=Tiny)
    assert acted >= {"torch-compile", "cuda-graph"}, said
    for wrap, apply_first in [(fsdp_root, True), (fsdp_layers, False)]:
        acted, said = compared_with_eager(wrap, names, apply_first, steps=7, make=Tiny)
        assert "torch-compile" in acted and "cuda-graph" not in acted and "FSDP gathers the weights" in said, said


def test_no_cuda_graph_is_built_for_a_model_that_is_sharded_after_its_plan(one_rank, monkeypatch):
    built = []
    monkeypatch.setattr("ceiling_scout.optimizer.passes.cuda_graph.why_not_capturable", lambda _: None)
    monkeypatch.setattr("ceiling_scout.optimizer.passes.cuda_graph._can_capture", lambda *_: built.append(1))
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4)).to(DEVICE), torch.ones(4, device=DEVICE)
    model.forward = lambda x: model[0](x).relu()
    cs.apply(model, plan_for(model, ["cuda-graph"]))
    model(x)
    with pytest.warns(UserWarning, match="without cuda-graph: FSDP gathers"):
        fsdp_root(model)(x)
    assert built == [1]


def padded_batch():
    torch.manual_seed(0)
    batch = texts([9, 3])
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


@pytest.mark.parametrize("way", ["around each shard", "within each shard", "within one shard"])
@pytest.mark.filterwarnings("ignore:Ceiling Scout")
def test_a_plan_says_so_if_checkpoints_hide_the_sharded_layers(one_rank, way):
    model = decoder(dtype=torch.float32, num_hidden_layers=1).train()
    layers = model.model.layers
    if way == "within each shard":
        layers[0] = checkpoint_wrapper(layers[0])
    else:
        model.gradient_checkpointing_enable()
    cs.apply(model, plan_for(model, ["no-needless-mask"]))
    if way != "within one shard":
        fully_shard(layers[0])
    fsdp_root(model)(**padded_batch()).loss.backward()
    forward = plan_of(model)
    codes = [part.code for graph in forward.tracer.graphs for part in graph.modules()]
    is_said = any("checkpoint_wrapper" in reason for reason in forward.notices.reasons)
    assert is_said == ("scaled_dot_product_attention" not in "".join(codes))
    assert not is_said or way == "around each shard"  # which newer transformers moves within the shard


def finding_unused(model):
    return DistributedDataParallel(model, find_unused_parameters=True)


@pytest.mark.parametrize(
    ("wrap", "name"), [(finding_unused, "unpad"), (finding_unused, "fused-loss"), (fsdp_root, "fused-loss")]
)
@pytest.mark.parametrize("weight", [0, 0.5])
def test_a_wrapper_does_not_read_the_logits(one_rank, wrap, name, weight):
    model, batch, outputs = decoder(num_hidden_layers=1), padded_batch(), []
    eager = copy.deepcopy(model)
    cs.apply(model, plan_for(model, [name]))
    for net in (wrap(eager), wrap(model)):
        outputs.append(output := net(**batch))
        (output.loss + weight * output.logits.square().mean() if weight else output.loss).backward()
    assert is_computed(outputs[1].logits) == bool(weight)
    found, expected = ([each.grad for each in net.parameters()] for net in (model, eager))
    torch.testing.assert_close(found, expected, **CLOSE)
    torch.testing.assert_close(outputs[1].logits + 0, outputs[0].logits, **CLOSE)


def is_computed(logits):
    return not isinstance(logits, LazyLogits) or logits._computed is not None


class Around(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **batch):
        return self.model(**batch)


@pytest.mark.parametrize("around", [lambda model: model, Around], ids=["itself", "its_parent"])
def test_padded_logits_can_be_read_once_fsdp_has_freed_the_weights(one_rank, around):
    model, batch = decoder(num_hidden_layers=1), padded_batch()
    expected = model(**batch).logits
    cs.apply(model, plan_for(model, ["unpad"]))
    with torch.no_grad(), pytest.warns(UserWarning, match="FSDP frees the weights"):
        output = fsdp_root(around(model))(**batch)
    torch.testing.assert_close(output.logits + 0, expected, **CLOSE)


def test_other_wrappers_are_refused(one_rank):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4)).to(DEVICE)
    plan = plan_for(model, ["gated-act"])
    fsdp1 = FullyShardedDataParallel(torch.nn.Linear(4, 4), device_id=torch.empty(0, device=DEVICE).device)
    for wrapped, message in [
        (DataParallel(model), "inside DataParallel cannot run a plan"),
        (fsdp1, "inside FullyShardedDataParallel cannot run a plan"),
        (torch.nn.Sequential(ddp(model)), "Pass the module within"),
        (parallelize_module(torch.nn.Linear(4, 4), mesh(), ColwiseParallel()), "tensor-parallel"),
    ]:
        with pytest.raises(cs.ScoutError, match=message):
            cs.apply(wrapped, plan)


def test_an_isolated_search_sends_nothing_but_other_threads_may(one_rank):
    model, x = torch.nn.Linear(4, 4), torch.ones(4, device=DEVICE)
    with pytest.raises(cs.ScoutError, match="SyncBatchNorm"), isolated(torch.nn.SyncBatchNorm(4), None):
        pass
    with pytest.raises(cs.ScoutError, match="allreduce"), isolated(model, None), suppress(cs.ScoutError):
        dist.all_reduce(x)
    gathered = [torch.zeros_like(x)]
    with isolated(model, None), ThreadPoolExecutor() as pool:
        pool.submit(dist.all_gather, gathered, x).result()
        pool.submit(dist.all_reduce, x).result()
    assert torch.equal(gathered[0], x)
    dist.all_reduce(x)


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.FileStore(sys.argv[1], 2), rank=int(sys.argv[2]), world_size=2)
    as_a_rank()
    dist.destroy_process_group()
