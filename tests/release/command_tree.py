from featmem_cli.main import app
from typer.main import get_command


def commands(command=None, words=()):
    """Each command's words, with typer's description of it."""
    command = command or get_command(app)
    for name, member in getattr(command, "commands", {}).items():
        yield from commands(member, (*words, name))
    if not hasattr(command, "commands"):
        yield " ".join(words), command
