import numpy as np
from torch import nn

from featmem.extract.backbones import create_backbone, restore_backbone
from featmem.imaging.picture import Picture


def create(backbone, weights=None, tap="stats", size=64):
    return create_backbone(backbone, weights=weights, tap=tap, size=size, window=None)


def restored(backbone, weights=None, tap="stats", size=64):
    module = backbone if isinstance(backbone, nn.Module) else None
    return restore_backbone(*create(backbone, weights, tap, size), module)


def pictures(count):
    """Grey and colour by turns, and of different sizes."""
    rng = np.random.default_rng(0)
    shapes = [(20 + index, 30, 1 + 2 * (index % 2)) for index in range(count)]
    return [Picture(rng.integers(0, 256, shape, dtype=np.uint8)) for shape in shapes]


def small_cnn(channels=3):
    return nn.Sequential(
        nn.Conv2d(channels, 4, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Conv2d(4, 6, 3, padding=1),
        nn.BatchNorm2d(6),
    )
