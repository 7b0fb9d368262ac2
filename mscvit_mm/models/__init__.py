"""Backbones, necks, heads and classifiers, which do not depend on data or training code."""

from .archs import Arch
from .attention import LMSSA
from .backbone import MSCViT
from .block import CFF, LFE
from .classifier import MirrorClassifier, get_network_name
from .head import BatchLinearHead, BatchMultiLabelHead
from .neck import GlobalMaxPooling, MSCViTNeck
from .plain import PlainCNN
from .timm_backbone import FrozenTimmBackbone, PooledTimmBackbone
from .timm_models import TimmMSCViT
from .wavelet import WTConv

__all__ = [
    "CFF",
    "LFE",
    "LMSSA",
    "Arch",
    "BatchLinearHead",
    "BatchMultiLabelHead",
    "FrozenTimmBackbone",
    "GlobalMaxPooling",
    "MSCViT",
    "MSCViTNeck",
    "MirrorClassifier",
    "PlainCNN",
    "PooledTimmBackbone",
    "TimmMSCViT",
    "WTConv",
    "get_network_name",
]
