"""What this CPU is fast at, which extraction and learning both ask."""

import torch


def has_bfloat16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.cpu._is_avx512_bf16_supported()  # torch 2.9 has no public way.
