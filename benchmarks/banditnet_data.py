"""Labelled data sets and the image networks for the BanditNet experiment."""

import gzip
import io
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class Labelled(NamedTuple):
    contexts: np.ndarray
    labels: np.ndarray


def letter(path: Path) -> tuple[Labelled, Labelled]:
    """UCI letter recognition, as CSV with a header and the label first: 16,000 rows and 4,000."""
    cells = np.char.strip(np.loadtxt(path, dtype=str, delimiter=",", skiprows=1), '"')
    contexts, labels = cells[:, 1:].astype(np.float32), np.unique(cells[:, 0], return_inverse=True)[1]
    return Labelled(contexts[:16_000], labels[:16_000]), Labelled(contexts[16_000:], labels[16_000:])


def fashion(folder: Path) -> tuple[Labelled, Labelled]:
    """Fashion-MNIST's four gzipped IDX files."""

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header).copy()

    def part(name: str) -> Labelled:
        images = read(f"{name}-images-idx3-ubyte.gz", 16).reshape(-1, 784)
        return Labelled(images, read(f"{name}-labels-idx1-ubyte.gz", 8).astype(np.int64))

    return part("train"), part("t10k")


def cifar(path: Path) -> tuple[Labelled, Labelled]:
    """CIFAR-10 as a tar archive of train/CLASS/N.jpg and test/CLASS/N.jpg."""
    from PIL import Image

    found = {"train": ([], []), "test": ([], [])}
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isfile() and member.name.endswith((".jpg", ".png")):
                part, label, _ = member.name.split("/")[-3:]
                image = Image.open(io.BytesIO(archive.extractfile(member).read()))
                found[part][0].append(np.asarray(image.convert("RGB")))
                found[part][1].append(label)
    train, test = (
        Labelled(np.stack(images), np.unique(labels, return_inverse=True)[1])
        for images, labels in found.values()
    )
    return train, test


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first = _convolution(inputs, outputs, 3, stride)
        self.second = _convolution(outputs, outputs, 3, 1)
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return (self.second(self.first(maps).relu_()) + self.shortcut(maps)).relu_()


class ResNet(nn.Module):
    """He et al.'s CIFAR network of depth 6·blocks + 2, on (rows, 32, 32, 3) bytes.

    `stride` 2 halves the image in the first layer, which leaves a quarter of the work.
    """

    def __init__(self, blocks: int, stride: int, shift: int, bfloat16: bool) -> None:
        super().__init__()
        self.shift, self.bfloat16 = shift, bfloat16
        widths = [16] + [width for width in (16, 32, 64) for _ in range(blocks)]
        self.body = nn.Sequential(
            _convolution(3, 16, 3, stride),
            nn.ReLU(inplace=True),
            *map(_Block, widths, widths[1:], strict=False),
        ).to(memory_format=torch.channels_last)
        self.head = nn.Linear(64, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.training:
            flipped = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
            images = torch.where(flipped, images.flip(2), images)
            top, left = torch.randint(2 * self.shift + 1, (2,)).tolist()
            images = functional.pad(images, (0, 0, *[self.shift] * 4), value=120)
            images = images[:, top : top + 32, left : left + 32]
        maps = ((images.float() - 120) / 64).permute(0, 3, 1, 2)
        with torch.autocast(images.device.type, torch.bfloat16, enabled=self.bfloat16):
            maps = self.body(maps)
        return self.head(maps.float().mean(dim=(2, 3)))
