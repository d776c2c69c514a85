"""The losses, as pure functions of tensors.

Targets are class indices (n,), or (n, findings) of 1, 0 and -1 for unknown.
"""

import torch
from torch import Tensor
from torch.nn import functional

MARGIN = 0.4
TEMPERATURE = 2.0


def tempered_weights(counts: Tensor, power: float) -> Tensor:
    """Weights of count^-power, scaled so that the average record weighs 1."""
    weights = counts.clamp(min=1) ** -power
    total = counts.sum(dim=-1, keepdim=True).clamp(min=1)
    return weights * total / (weights * counts).sum(dim=-1, keepdim=True).clamp(min=1)


def effective_number_weights(counts: Tensor, beta: float) -> Tensor:
    """Weights of (1 - beta) / (1 - beta^count), scaled to sum to the number of classes."""
    weights = (1 - beta) / (1 - beta ** counts.clamp(min=1))
    return weights / weights.mean(dim=-1, keepdim=True)


def focal(logits: Tensor, targets: Tensor, weights: Tensor, gamma: float = 0.0) -> Tensor:
    """The mean of -weight * (1 - p)^gamma * log p, where p is the true answer's probability.

    `weights` is (classes,), or (findings, 2) for each finding's negatives and positives. Unknown
    targets are left out. No gradient flows through the focal factor.
    """
    if targets.ndim == 1:
        log_p = logits.log_softmax(dim=1).gather(1, targets[:, None])[:, 0]
        weight = weights[targets]
    else:
        log_p = functional.logsigmoid(torch.where(targets == 1, logits, -logits))
        weight = torch.where(targets == 1, weights[:, 1], weights[:, 0])
    known = targets >= 0
    terms = -weight * (1 - log_p.detach().exp()) ** gamma * log_p
    return _mean_where(terms, known)


def centre(embeddings: Tensor, centres: Tensor, targets: Tensor) -> Tensor:
    """The mean Euclidean distance from each embedding to its class's centre."""
    distances: Tensor = (embeddings - centres[targets]).norm(dim=1)
    return distances.mean()


def skill(logits: Tensor, targets: Tensor) -> Tensor:
    """The true class's mean probability, from 0 at chance to 1. No gradient flows through it."""
    classes = logits.shape[1]
    right = logits.detach().softmax(dim=1).gather(1, targets[:, None]).mean()
    return ((right * classes - 1) / (classes - 1)).clamp(min=0)


def distillation(logits: Tensor, teacher: Tensor, records: Tensor, *, multi_label: bool) -> Tensor:
    """T^2 x KL(teacher || student) at temperature T, over the records that the mask selects."""
    if multi_label:
        logits, teacher = (torch.stack([z, torch.zeros_like(z)], -1) for z in (logits, teacher))
    log_student = (logits / TEMPERATURE).log_softmax(dim=-1)
    log_teacher = (teacher / TEMPERATURE).log_softmax(dim=-1)
    divergence = (log_teacher.exp() * (log_teacher - log_student)).sum(dim=-1)
    if multi_label:
        divergence = divergence.mean(dim=1)
    return TEMPERATURE**2 * _mean_where(divergence, records)


def margin(cosines: Tensor, targets: Tensor, is_new: Tensor, k: int) -> Tensor:
    """How far an old class's cosine falls short of leading the k closest new classes by MARGIN.

    Averaged over k and over the records of old classes. `is_new` marks at least k classes.
    """
    own = cosines.gather(1, targets[:, None])
    rivals = cosines.masked_fill(~is_new, -torch.inf).topk(k, dim=1).values
    return _mean_where((rivals - own + MARGIN).relu().mean(dim=1), ~is_new[targets])


def _mean_where(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)
