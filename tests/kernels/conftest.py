import memory_watch
import pytest
from quick_interpreter import patch_once_a_launch


@pytest.fixture(autouse=True)
def watched_memory(monkeypatch):
    patch_once_a_launch(monkeypatch)
    memory_watch.watch(monkeypatch)
