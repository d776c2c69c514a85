"""`peer`, `send` and `receive`."""

from .commands import group

app = group()
peers = group("Introduce sites to each other.")
