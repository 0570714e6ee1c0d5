"""Layers, each in a file with its size, its initial weights and its rules of differentiation."""

from .base import Layer, checked_layers
from .bound import Block, BoundLayer, Site, bind_all
from .dense import BoundDense, Dense
from .gated import BoundGatedDense, GatedDense
from .layer_norm import LayerNorm
from .output import Output
from .residual import Residual

__all__ = [
    "Block",
    "BoundDense",
    "BoundGatedDense",
    "BoundLayer",
    "Dense",
    "GatedDense",
    "Layer",
    "LayerNorm",
    "Output",
    "Residual",
    "Site",
    "bind_all",
    "checked_layers",
]
