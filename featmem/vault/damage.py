"""The one wording for damage, wherever it is found."""

from featmem.errors import DamagedError

MISSING = "is missing"


class DamagedFileError(DamagedError):
    """One file of a memory is not what its parent says it is."""

    def __init__(self, file: str, problem: str) -> None:
        super().__init__(
            f"The memory is damaged: {file} {problem}. `featmem audit verify` lists what is "
            "affected; `featmem restore` brings back a backup."
        )
        self.file = file
        self.problem = problem
