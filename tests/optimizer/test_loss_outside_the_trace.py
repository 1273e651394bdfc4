"""A model that picks its labelled tokens outside the traced graph, as TRL's does, still loses its padding."""

import peft
import pytest
import torch
from padded_batches import texts
from small_models import DEVICE, decoder

from ceiling_scout.optimizer.install import RemediedForward
from ceiling_scout.optimizer.padding.padded_call import PaddedCall

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has no variable-length kernel in float64")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        model = decoder(dtype=torch.float64).train()
        model.gradient_checkpointing_enable({"use_reentrant": False})
        self.layers = peft.inject_adapter_in_model(peft.LoraConfig(init_lora_weights=False), model).model

    def forward(self, input_ids, attention_mask, labels):
        return self.layers(input_ids, attention_mask, use_cache=False).last_hidden_state


def labelled(states, labels):
    return states[:, :-1].to(labels.device)[labels[:, 1:] != -100]


def written_through_a_slice(states, labels):
    part = states[:, 1:]
    part.mul_(2)
    return states[labels != -100]


def watched(states, labels):
    states.register_hook(lambda grad: 3 * grad)
    return labelled(states, labels)


READS = {
    "labelled": (labelled, "right", False),
    "watched": (watched, "right", False),
    "predicted-from-padding": (labelled, "left", True),
    "whole-slice": (lambda states, labels: states[:, 1:, ::2] * 1, "right", True),
    "written": (written_through_a_slice, "right", True),
}


def test_the_padding_is_computed_only_if_it_is_read(monkeypatch):
    model, runs, run = Model(), [], PaddedCall.run
    forward = RemediedForward(model, ["unpad"], strict=True)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    monkeypatch.setattr(PaddedCall, "run", lambda *args: runs.append(1) or run(*args))
    monkeypatch.setattr("ceiling_scout.optimizer.passes.unpad.MAX_READ_SCORE", 100)
    for name, (read, side, reads_padding) in READS.items():
        runs.clear()
        batch = texts([7, 3, 5], side)
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        results = [read(each(**batch, labels=labels), labels) for each in (forward, model)]
        ours, eager = ((y, torch.autograd.grad(y.sin().sum(), trained)) for y in results)
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=2e-5)  # the norms work in float32
        assert forward.remedies[0].summary() and bool(runs) == reads_padding, name
    assert len(forward.tracer.graphs) == 1  # the hook on the frozen embeddings did not part it


def test_trls_fused_head_computes_no_padding(monkeypatch):
    utils = pytest.importorskip("trl.trainer.utils")
    monkeypatch.setattr(utils, "_use_triton", lambda device: True)  # it then picks its tokens as on a GPU
    monkeypatch.setattr(PaddedCall, "run", lambda *_: pytest.fail("the padded graph ran"))
    model, batch = decoder(dtype=torch.float32).train(), texts([7, 3, 5])
    utils.add_fused_lm_head(model)
    batch |= {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100), "fused_lm_head": True}
    forward, weights = RemediedForward(model, ["unpad"], strict=True), list(model.parameters())
    losses = [each(**batch).loss for each in (forward, model)]
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, weights)) for loss in losses))
    assert forward.remedies[0].summary()


def test_trls_defaults_lose_their_padding():
    """With checkpoints, Dynamo reads the mask's length by `aten.sym_size`."""
    utils = pytest.importorskip("trl.trainer.utils")
    lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    model, batch = peft.get_peft_model(decoder(dtype=torch.float32), lora).train(), texts([7, 3, 5])
    model.enable_input_require_grads()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    utils.add_fused_lm_head(model.get_base_model())
    batch |= {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100), "fused_lm_head": True}
    forward = RemediedForward(model, ["unpad"], strict=True)
    torch.testing.assert_close(forward(**batch, use_cache=False).loss, model(**batch).loss)
    assert forward.remedies[0].summary()
