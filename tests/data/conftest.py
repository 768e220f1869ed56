import pytest

from tests.support import data_hub


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """An empty working folder and empty caches. Calling it moves to another machine's caches."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDTUNE_SIGNED_URLS", "")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    data_hub.use_new_machine(monkeypatch, tmp_path / "caches")
    with data_hub.only_loopback(monkeypatch):
        yield lambda name: data_hub.use_new_machine(monkeypatch, tmp_path / "caches" / name)


@pytest.fixture
def hub(machine, monkeypatch):
    with data_hub.serving(data_hub.DataHub()) as served:
        data_hub.use_hub(monkeypatch, served)
        yield served


@pytest.fixture
def web(machine):
    with data_hub.serving(data_hub.Server()) as served:
        yield served
