"""Backbones, heads, presets and weight import."""

from medvit.networks.backbone import Backbone, Level, register_backbone
from medvit.networks.ensemble import Ensemble
from medvit.networks.factory import create_model, list_models, size_multiple
from medvit.networks.iformer import IFormer
from medvit.networks.presets import Preset
from medvit.networks.vit import ViT

__all__ = ["Backbone", "Ensemble", "IFormer", "Level", "Preset", "ViT"]
__all__ += ["create_model", "list_models", "register_backbone", "size_multiple"]
