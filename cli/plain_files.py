"""`export` and `import`."""

from .commands import group

app = group()
