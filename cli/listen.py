"""`listen`."""

from .commands import group

app = group()
