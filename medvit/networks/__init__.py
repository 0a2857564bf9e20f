"""Backbones, heads, presets and weight import."""

from medvit.networks.ensemble import Ensemble
from medvit.networks.factory import create_model, list_models, size_multiple
from medvit.networks.iformer import IFormer
from medvit.networks.vit import ViT

__all__ = ["Ensemble", "IFormer", "ViT", "create_model", "list_models", "size_multiple"]
