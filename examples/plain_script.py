"""The baseline: ResNet-18 `stats` features as one would extract them without featmem.

    python examples/plain_script.py IMAGES features.h5

The output is not encrypted, and holds the files' paths.
"""

import argparse
from pathlib import Path

import h5py
import numpy as np
import pydicom
import timm
import torch
from PIL import Image
from pydicom.pixels import apply_modality_lut, apply_voi_lut
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

SUFFIXES = {".dcm", ".jpeg", ".jpg", ".png", ".tif", ".tiff"}
TRANSFORM = transforms.Compose(
    [
        transforms.Resize((224, 224)),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def open_dicom(path: Path) -> Image.Image:
    dataset = pydicom.dcmread(path)
    pixels = dataset.pixel_array
    if dataset.SamplesPerPixel == 1:
        values = apply_voi_lut(apply_modality_lut(pixels, dataset), dataset).astype(np.float32)
        values = (values - values.min()) / (np.ptp(values) or 1)
        if dataset.PhotometricInterpretation == "MONOCHROME1":
            values = 1 - values
        pixels = (values * 255).round().astype(np.uint8)
    return Image.fromarray(pixels)


class Images(Dataset[torch.Tensor]):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        path = self.paths[index]
        image = open_dicom(path) if path.suffix.lower() == ".dcm" else Image.open(path)
        return TRANSFORM(image.convert("RGB"))


def main() -> None:
    parser = argparse.ArgumentParser(description="Extract features without featmem.")
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()

    paths = sorted(path for path in arguments.images.rglob("*") if path.suffix.lower() in SUFFIXES)
    model = timm.create_model(
        "resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(1, 2, 3, 4)
    ).eval()
    with h5py.File(arguments.out, "w") as file, torch.inference_mode():
        file["paths"] = [str(path) for path in paths]
        features = file.create_dataset("features", (len(paths), 1920), dtype="float16")
        done = 0
        for images in DataLoader(Images(paths), batch_size=32, num_workers=2):
            moments = []
            for maps in model(images):
                moments += [maps.mean(dim=(2, 3)), maps.std(dim=(2, 3), correction=0)]
            features[done : done + len(images)] = torch.cat(moments, dim=1).numpy()
            done += len(images)


if __name__ == "__main__":
    main()
