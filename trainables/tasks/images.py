"""Labelled images from IDX files or a folder per class, for the tasks that classify them."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from trainables import Rows, SettingError
from trainables.data.files import read_bytes
from trainables.tasks.parts import PART_NAMES

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MOST_BYTES = 8 * 2**30


class Images(TensorDataset):
    """Images (rows, channels, height, width) as floats from 0 to 1, and labels that index `classes`."""

    def __init__(self, images: Tensor, labels: Tensor, classes: Sequence[str]) -> None:
        super().__init__(images, labels)
        self.classes = list(classes)


def load_images(path: Path | None, size: int | None = None) -> Rows:
    """The images under `path`, or scikit-learn's digits, resized to `size` x `size` if that is given.

    Parts that the files do not set apart are held out, stratified: a fifth each to validate and to test. Of IDX files
    with a test part a twelfth validates, which gives MNIST's usual 55,000 and 5,000.
    """
    val_fraction = 0.2
    if path is None:
        parts = {"train": _digits(size)}
    elif not path.is_dir():
        raise SettingError(f"task.path={path} is not a folder. Give one that holds IDX files, or a folder per class.")
    elif files := _idx_files(path):
        parts = _idx_parts(files, size)
        val_fraction = 1 / 12 if "test" in parts else 0.2
    else:
        parts = _folder_parts(path, size)
    train = parts["train"]
    _check_classes(train, path)
    return Rows(train, labels=train.tensors[1].numpy(), val=parts.get("val", val_fraction), test=parts.get("test", 0.2))


def describe_images(train: Any) -> dict[str, Any]:
    """What a model needs to know of the training fold: `shape`, `classes`, and each channel's `mean` and `std`."""
    images = train.tensors[0]
    std, mean = torch.std_mean(images, dim=(0, 2, 3), correction=0)
    return {"shape": list(images.shape[1:]), "classes": train.dataset.classes, "mean": mean, "std": std.clamp_min(1e-3)}


def read_listed_images(files: Sequence[Any], shape: Sequence[int]) -> Tensor:
    """New image files, brought to the shape (channels, height, width) of the training images."""
    return torch.stack([_read_image(Path(str(file)), shape) for file in files])


def _check_classes(train: Images, path: Path | None) -> None:
    counts = torch.bincount(train.tensors[1], minlength=len(train.classes)).tolist()
    if len(counts) < 2:
        raise SettingError(f"task.path={path} has only the class {train.classes}. Classifying needs two or more.")
    if scarce := {name: count for name, count in zip(train.classes, counts, strict=True) if count < 2}:
        raise SettingError(
            f"task.path={path} has classes with under two training images: {scarce}. Add some, or remove the class."
        )


def _resized(images: Tensor, size: int | None) -> Tensor:
    if size is None:
        return images
    _check_memory((len(images), images.shape[1], size, size))
    return torch.nn.functional.interpolate(images, (size, size), mode="bilinear", antialias=True)


def _check_memory(shape: Sequence[int]) -> None:
    if (needed := 4 * math.prod(shape)) > MOST_BYTES:
        raise SettingError(f"Images of shape {tuple(shape)} need {needed / 2**30:.0f} GiB. Set a smaller task.size.")


def _digits(size: int | None) -> Images:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    return Images(_resized(images, size), torch.tensor(digits.target).long(), list("0123456789"))


def _idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """IDX files by part and by content ("images" or "labels"). torchvision keeps them in a subfolder `raw`."""
    found: dict[tuple[str, str], Path] = {}
    for file in sorted([*folder.glob("*"), *folder.glob("raw/*")]):
        match = re.fullmatch(r"(.*?)[-_.]?(images|labels)[-_.]idx\d[-_.]\w+(\.gz)?", file.name.lower())
        if not match or file.name.startswith(".") or not file.is_file():
            continue
        part = (PART_NAMES | {"t10k": "test"}).get(re.split("[-_.]", match[1])[-1], "train")
        other = found.setdefault((part, match[2]), file)
        if other.name.removesuffix(".gz") != file.name.removesuffix(".gz"):
            raise SettingError(f"{folder} has two sets of {part} {match[2]}: {other.name} and {file.name}. Keep one.")
    return found


def _idx_parts(files: Mapping[tuple[str, str], Path], size: int | None) -> dict[str, Images]:
    arrays = {}
    for part in sorted({"train", *(part for part, _ in files)}):
        if lacking := [content for content in ("images", "labels") if (part, content) not in files]:
            raise SettingError(f"{next(iter(files.values())).parent} has no IDX file of {part} {lacking[0]}. Add it.")
        images = _read_idx(files[part, "images"])
        labels = _read_idx(files[part, "labels"])
        if images.ndim not in (3, 4) or labels.shape != images.shape[:1]:
            raise SettingError(
                f"{files[part, 'images']} has shape {images.shape} and its labels {labels.shape}. Give one label per "
                "image."
            )
        arrays[part] = (images, labels)
    if len(shapes := {images.shape[1:] for images, _ in arrays.values()}) > 1:
        raise SettingError(
            f"The IDX files beside {files['train', 'images']} hold images of different shapes: {shapes}."
        )
    classes = np.unique(np.concatenate([labels for _, labels in arrays.values()]))
    parts = {}
    for part, (images, labels) in arrays.items():
        pixels = torch.from_numpy(images.astype(np.float32)).div_(255 if images.dtype == np.uint8 else 1)
        pixels = pixels.unsqueeze(1) if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2).contiguous()
        parts[part] = Images(
            _resized(pixels, size), torch.from_numpy(classes.searchsorted(labels)), [str(label) for label in classes]
        )
    return parts


def _read_idx(file: Path) -> np.ndarray:
    data = read_bytes(file)
    try:
        if data[:2] != b"\0\0":
            raise ValueError("it does not start with two zero bytes")
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, IDX_TYPES[data[2]], offset=4 + shape.nbytes).reshape(shape)
    except (ValueError, LookupError) as error:
        raise SettingError(f"{file} is not a whole IDX file ({error}). Fetch it again.") from None


def _subfolders(folder: Path) -> list[Path]:
    return sorted(sub for sub in folder.iterdir() if sub.is_dir() and not sub.name.startswith((".", "__MACOSX")))


def _folder_parts(root: Path, size: int | None) -> dict[str, Images]:
    folders = {PART_NAMES[sub.name.lower()]: sub for sub in _subfolders(root) if sub.name.lower() in PART_NAMES}
    if "train" not in folders:
        folders = {"train": root}
    files = {part: _files_by_class(folder) for part, folder in folders.items()}
    classes = list(files["train"])
    shape = _common_shape([file for part in files.values() for group in part.values() for file in group], size)
    parts = {}
    for part, by_class in files.items():
        if unknown := sorted(set(by_class) - set(classes)):
            raise SettingError(
                f"{folders[part]} has classes that {folders['train']} lacks: {unknown}. Name them alike."
            )
        labels = torch.tensor([classes.index(name) for name, group in by_class.items() for _ in group])
        images = read_listed_images([file for group in by_class.values() for file in group], shape)
        parts[part] = Images(images, labels, classes)
    return parts


def _files_by_class(folder: Path) -> dict[str, list[Path]]:
    found = {}
    others = []
    for sub in _subfolders(folder):
        files = sorted(file for file in sub.rglob("[!.]*") if file.is_file() and file.name != "Thumbs.db")
        files = [file for file in files if not any(name.startswith(".") for name in file.relative_to(sub).parts)]
        others += [file for file in files if file.suffix.lower() not in IMAGE_SUFFIXES]
        if images := [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]:
            found[sub.name] = images
    if not found:
        raise SettingError(f"{folder} has neither IDX files nor a folder of images per class, such as cat/1.png.")
    if others:
        warnings.warn(
            f"{len(others)} file(s) such as {others[0]} are of no known image type, and are left out.", stacklevel=2
        )
    return found


def _open_image(file: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(file) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise SettingError(f"{file} cannot be read as an image ({error}). Replace or remove it.") from None


def _common_shape(files: Sequence[Path], size: int | None) -> tuple[int, int, int]:
    channels = 1
    sizes = dict[tuple[int, int], Path]()
    for file in files:
        image = _open_image(file)
        channels = channels if image.mode in ("1", "L", "LA", "I", "I;16", "I;16B", "F") else 3
        sizes.setdefault(image.size, file)
        if size is None and len(sizes) > 1:
            examples = " and ".join(f"{name} is {width}x{height}" for (width, height), name in sizes.items())
            raise SettingError(f"The images differ in size: {examples}. Set task.size, such as task.size=32.")
    width, height = (size, size) if size else next(iter(sizes))
    _check_memory((len(files), channels, height, width))
    return channels, height, width


def _read_image(file: Path, shape: Sequence[int]) -> Tensor:
    from PIL import Image

    image = _open_image(file)
    if image.mode.startswith(("I", "F")):
        # Pillow's conversion to 8 bits would clip these, not scale them.
        pixels = np.asarray(image, dtype=np.float32) / (1 if image.mode == "F" else 65535)
    else:
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        pixels = np.asarray(image.convert("L" if shape[0] == 1 else "RGB"), dtype=np.float32) / 255
    planes = torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1).expand(shape[0], -1, -1)
    if list(planes.shape) == list(shape):
        return planes
    return torch.nn.functional.interpolate(planes[None], tuple(shape[1:]), mode="bilinear", antialias=True)[0]
