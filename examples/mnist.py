"""Train on a folder of MNIST-format IDX files, gzipped or not, such as Fashion-MNIST."""

import argparse
import gzip
import math
import sys
from pathlib import Path

import numpy as np

import nn_xp as nn


def read_idx(folder: Path, prefix: str) -> np.ndarray:
    paths = sorted(path for path in folder.glob(f"{prefix}*ubyte*") if path.is_file())
    if not paths:
        sys.exit(f"{folder} has no file named like {prefix}-idx*-ubyte")
    raw = paths[0].read_bytes()
    raw = gzip.decompress(raw) if paths[0].suffix == ".gz" else raw
    if raw[:3] != b"\0\0\x08":
        sys.exit(f"{paths[0]} is not an IDX file of bytes")
    shape, start = np.frombuffer(raw, ">u4", count=raw[3], offset=4).tolist(), 4 + 4 * raw[3]
    if len(raw) - start != math.prod(shape):
        sys.exit(f"{paths[0]} has {len(raw) - start} values, but its header says {shape}")
    return np.frombuffer(raw, np.uint8, offset=start).reshape(shape)


def read_set(folder: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    images = read_idx(folder, f"{name}-images")
    return images.reshape(len(images), -1) / np.float32(255), read_idx(folder, f"{name}-labels")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--device", default=nn.devices()[:2][-1])
    options = parser.parse_args()
    print(f"device: {options.device}")
    sets = (*read_set(options.folder, "train"), *read_set(options.folder, "t10k"))
    x, y, test_x, test_y = (nn.to_device(array, options.device) for array in sets)

    net = nn.MLP((x.shape[1], 256, 128, int(y.max()) + 1), output="softmax")
    rate = nn.CosineDecay(2e-3, options.epochs, warmup=options.epochs / 20)
    result = nn.train(
        nn.Objective(net, x, y),
        net.init(seed=0, like=x),
        nn.Adam(rate, weight_decay=0.05),
        epochs=options.epochs,
        batch_size=128,
        dropout=0.1,
    )
    print(f"trained with {result.engine}")
    predicted, _ = net.classify(result.params, test_x)
    print(f"test accuracy: {float((predicted == test_y).mean()):.2%}")


if __name__ == "__main__":
    main()
