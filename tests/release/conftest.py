import threading
from contextlib import nullcontext

import pytest

from tests.cli.conftest import cli  # noqa: F401


@pytest.fixture
def listener_stops_at_once(monkeypatch):
    (stop := threading.Event()).set()
    monkeypatch.setattr("featmem_cli.listen._stop_on_signals", lambda: nullcontext(stop))
