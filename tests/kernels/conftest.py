import memory_watch
import pytest


@pytest.fixture(autouse=True)
def watched_memory(monkeypatch):
    memory_watch.watch(monkeypatch)
