"""The Triton kernels, under the names of their equals in `torch_kernels`.

Triton reads TRITON_INTERPRET when it is first imported, and again when these modules are.
"""

from featmem.extract.cuda.triton_maps import activate, activate_and_pool, statistics
from featmem.extract.cuda.triton_resize import resize

__all__ = ["activate", "activate_and_pool", "resize", "statistics"]
