import pytest
import torch
from quick_interpreter import patch_once_a_launch

from ceiling_scout.optimizer.passes import torch_compile


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    yield
    torch._dynamo.reset()
    torch_compile._in_use.clear()


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    patch_once_a_launch(monkeypatch)
