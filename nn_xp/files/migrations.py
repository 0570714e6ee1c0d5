"""Bring what an earlier release saved into today's shape."""

from typing import Any

import numpy as np


def upgrade(tree: dict[str, Any]) -> None:
    """Change a file's tree in place."""
    for memory in tree.get("run", {}).get("state", {}).get("memories", []):
        # L-BFGS kept a list `[s, y, s @ y, scale]` for each step.
        if pairs := memory.pop("pairs", None):
            vectors = np.stack([vector for pair in pairs for vector in pair[:2]])
            products = vectors @ vectors[1::2].T
            products[::2] = np.triu(products[::2])
            memory.update(vectors=vectors, products=products)
