"""Where the arithmetic runs, and in which precision it is fast there."""

import re

import torch

from featmem.errors import InputError, UsageError
from featmem.hardware import has_bfloat16

_ONEDNN_OPERATORS = (
    "_convolution_pointwise",
    "_convolution_pointwise_",
    "_linear_pointwise",
    "_reorder_convolution_weight",
    "_reorder_linear_weight",
)
"""Private to torch, so a later one may lack them. `kernels` then uses plain operations."""


def choose_device(name: str | None) -> torch.device:
    """The device called `name`; without a name, CUDA where present and otherwise the CPU."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    wanted = name.strip().lower()
    if wanted == "cpu":
        return torch.device("cpu")
    card = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", wanted)
    if card is None:
        raise UsageError(f"There is no device called {name!r}. Use cpu, cuda or cuda:N.")
    index, cards = int(card[1] or 0), torch.cuda.device_count()
    if index >= cards:
        raise InputError(
            f"The device {wanted} is not there: PyTorch sees {cards} CUDA card(s). "
            "Use --device cpu, or check the driver and that PyTorch was built for CUDA."
        )
    return torch.device("cuda", index)


def has_onednn(device: torch.device) -> bool:
    """Whether oneDNN's fused x86 kernels can run on `device`."""
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and all(hasattr(torch.ops.mkldnn, name) for name in _ONEDNN_OPERATORS)
    )


def fast_dtype(device: torch.device) -> torch.dtype:
    """The narrowest float that a CPU computes natively: emulated bfloat16 is slower."""
    return torch.bfloat16 if has_onednn(device) and has_bfloat16() else torch.float32
