import pytest


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """No test sees the identity, passphrase or memory of whoever runs the suite."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("FEATMEM_HOME", str(folder))
    for name in ("FEATMEM_MEMORY", "FEATMEM_PASSPHRASE"):
        monkeypatch.delenv(name, raising=False)
    return folder
