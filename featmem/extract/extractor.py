"""Pictures to features, on the fastest path that agrees with the float32 reference."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from featmem.errors import InputError
from featmem.extract.backbones import Backbone
from featmem.extract.cores import single_core_workers
from featmem.extract.devices import fast_dtype
from featmem.extract.fused_resnet import FusedResNet
from featmem.extract.fused_vit import FusedTransformer, is_plain_transformer
from featmem.extract.kernels import Target
from featmem.extract.resnet import ResNet
from featmem.extract.taps import read_tap
from featmem.imaging.picture import Picture
from featmem.recipe import PYTHON_MODULE

MIN_COSINE = 0.999
CHECKED_PICTURES = 4

_PIXELS_PER_CALL = {"cpu": 4 * 224**2, "cuda": 64 * 224**2}
_MAX_PICTURES_PER_CALL = 64
_CALLS_PER_WORKER = 8
_MAX_WORKERS = 16
_FLOAT16_MAX = float(np.finfo(np.float16).max)
_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)

Prepared = NDArray[np.float32]
_Forward = Callable[[Tensor], Tensor]


class Extractor:
    """Call `prepare` from any thread, and `features` from one thread at a time."""

    def __init__(self, backbone: Backbone, device: torch.device) -> None:
        self._backbone, self._recipe = backbone, backbone.recipe
        pictures = _PIXELS_PER_CALL[device.type] // self._recipe.size**2
        if isinstance(backbone.network, ResNet) and fast_dtype(device) == torch.float32:
            pictures *= (
                2  # Winograd's weights are several times the size, and each call reads them.
            )
        pictures = min(max(pictures, 1), _MAX_PICTURES_PER_CALL)
        self._target = Target(device, fast_dtype(device), pictures)
        self._workers: ThreadPoolExecutor | None = None
        self._unchecked = CHECKED_PICTURES
        self._is_reference = False
        self.batch_size = pictures * _CALLS_PER_WORKER
        """The count of pictures that keeps the device busy for one call of `features`."""
        self.notice: str | None = None
        """Says so if the fast path was given up."""

        if self._recipe.backbone == PYTHON_MODULE:
            # Nothing is known of what the caller's code tolerates.
            self._use_reference()
        elif (fuse := self._fuser()) is None:
            self._forward: _Forward = _autocast(backbone, self._target)
        elif device.type == "cpu":
            count = min(torch.get_num_threads(), _MAX_WORKERS)
            self._workers = single_core_workers(count)
            # The best packing of weights depends on the thread count of whoever packs them.
            self._forward = self._workers.submit(fuse).result()
            self.batch_size *= count
        else:
            self._forward = fuse()

    def prepare(self, picture: Picture) -> Prepared:
        """The picture as (size, size, 1 or 3) brightness."""
        brightness = picture.resized(self._recipe.size)
        if brightness.shape[2] > len(self._recipe.mean):
            brightness = (brightness * _LUMA).sum(axis=2, keepdims=True, dtype=np.float32)
        return brightness

    def features(self, prepared: Sequence[Prepared]) -> NDArray[np.float16]:
        """One feature for each picture, which on one CPU depends on that picture alone."""
        if not len(prepared):
            return np.empty((0, *self._recipe.shape), dtype=np.float16)
        features = self._run(prepared)
        if not self._is_reference and not self._agrees(prepared, features):
            self.notice = (
                f"The fast path did not match the float32 reference (cosine {MIN_COSINE}) on "
                "these images, so featmem went on in float32, which is slower."
            )
            self._use_reference()
            features = self._run(prepared)
        if features.isnan().any():
            raise InputError("The backbone gave features that are not numbers. Check its weights.")
        return features.clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half().contiguous().numpy()

    def _fuser(self) -> Callable[[], _Forward] | None:
        network, tap = self._backbone.network, self._backbone.tap
        if isinstance(network, ResNet):
            return partial(FusedResNet, network, tap, self._recipe.size, self._target)
        if is_plain_transformer(network):
            return partial(FusedTransformer, network, tap, self._target)
        return None

    def _use_reference(self) -> None:
        network, tap = self._backbone.network, self._backbone.tap
        if self._target.device.type != "cpu":
            network = copy.deepcopy(network).to(self._target.device)
        self._forward = lambda images: read_tap(network, tap, images.contiguous())
        self._workers = None
        self._is_reference = True

    def _agrees(self, prepared: Sequence[Prepared], features: Tensor) -> bool:
        """Whether nothing overflowed, and the first pictures of this run match the reference."""
        if not features.isfinite().all():
            return False
        checked = prepared[: self._unchecked]
        self._unchecked -= len(checked)
        for picture, feature in zip(checked, features, strict=False):
            expected = self._backbone.reference(self._images([picture], 1)).flatten().double()
            actual = feature.flatten().double()
            # As a product, so that a feature of zeros needs no division.
            if expected @ actual < MIN_COSINE * expected.norm() * actual.norm():
                return False
        return True

    def _run(self, prepared: Sequence[Prepared]) -> Tensor:
        step = self._target.pictures
        calls = [prepared[start : start + step] for start in range(0, len(prepared), step)]
        results = self._workers.map(self._call, calls) if self._workers else map(self._call, calls)
        return torch.cat(list(results)).cpu()

    def _call(self, prepared: Sequence[Prepared]) -> Tensor:
        # Kernels choose their order of summation by shape, so every call has the same one.
        images = self._images(prepared, self._target.pictures)
        with torch.inference_mode():
            return self._forward(images.to(self._target.device))[: len(prepared)]

    def _images(self, prepared: Sequence[Prepared], count: int) -> Tensor:
        """Normalised channels-last images, padded with blank ones to `count`."""
        recipe = self._recipe
        size, channels = recipe.size, len(recipe.mean)
        images = np.zeros((count, size, size, channels), dtype=np.float32)
        for image, picture in zip(images, prepared, strict=False):
            image[:] = picture
        # By whole rows, since NumPy is slow over an innermost axis of three.
        rows = images.reshape(-1, size * channels)
        rows -= np.tile(np.array(recipe.mean, np.float32), size)
        rows /= np.tile(np.array(recipe.std, np.float32), size)
        return torch.from_numpy(images).permute(0, 3, 1, 2)


def _autocast(backbone: Backbone, target: Target) -> _Forward:
    """Any timm network as it is, channels-last and in the device's fast precision."""
    network = copy.deepcopy(backbone.network).to(target.device)
    reduced = target.dtype != torch.float32

    def forward(images: Tensor) -> Tensor:
        with torch.autocast(target.device.type, target.dtype if reduced else None, reduced):
            return read_tap(network, backbone.tap, images)

    return forward
