"""The published networks as timm models, with the weight names of this package's checkpoints."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from timm.models import FeatureInfo, build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn

from .archs import MODEL_SIZES
from .backbone import MSCViT
from .layers import init_release_weights
from .neck import MSCViTNeck

# `register_model` reads this name from the module.
default_cfgs = generate_default_cfgs(
    {
        f"mscvit_{size}": {
            "input_size": (3, 224, 224),
            "crop_pct": 224 / 256,
            "first_conv": "backbone.stem.0",
            "classifier": "head.fc",
        }
        for size in MODEL_SIZES
    }
)


class TimmMSCViT(nn.Module):
    """`MSCViT`, its neck and a linear head, behind timm's interface.

    Args:
        num_classes: Number of classes; 0 returns the pooled features.
        in_chans: Number of input channels.
        drop_rate: Dropout rate before the head.
        global_pool: 'avg', or '' for the neck's unpooled feature map.
        **options: Arguments of `MSCViT`.
    """

    def __init__(
        self,
        num_classes: int = 1000,
        in_chans: int = 3,
        drop_rate: float = 0.0,
        global_pool: str = "avg",
        **options: Any,
    ) -> None:
        super().__init__()
        self.backbone, self.drop_rate = MSCViT(in_channels=in_chans, **options), drop_rate
        self.num_features = self.backbone.channels[-1]
        self.neck = MSCViTNeck(self.num_features)
        self.head_hidden_size = self.neck.out_channels
        self.reset_classifier(num_classes, global_pool)

    def get_classifier(self) -> nn.Module:
        return self.head["fc"]

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        if global_pool not in (None, "avg", ""):
            raise ValueError(f"global_pool must be 'avg' or '', got {global_pool!r}.")
        self.num_classes = num_classes
        self.global_pool: str = self.global_pool if global_pool is None else global_pool
        fc = nn.Linear(self.head_hidden_size, num_classes) if num_classes else nn.Identity()
        init_release_weights(fc)
        self.head = nn.ModuleDict({"fc": fc}).to(next(self.neck.parameters()))

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        for stage in self.backbone.stages:
            stage.with_cp = enable  # type: ignore[assignment]

    def forward_features(self, x: Tensor) -> Tensor:
        return self.backbone(x)[-1]

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = self.neck(x)[0] if self.global_pool else self.neck.layers(x)
        x = F.dropout(x, self.drop_rate, self.training)
        return x if pre_logits else self.head["fc"](x.movedim(1, -1)).movedim(-1, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


class TimmMSCViTFeatures(nn.Module):
    """The model of `features_only=True`. It loads a classifier's checkpoint, without the head."""

    def __init__(self, model: TimmMSCViT, out_indices: int | Sequence[int]) -> None:
        super().__init__()
        self.backbone = backbone = model.backbone
        stages = list(range(len(backbone.stages)))
        # As elsewhere in timm, an integer is a number of last stages.
        indices = stages[-out_indices:] if isinstance(out_indices, int) else out_indices
        backbone.out_indices = tuple(stages[index] for index in indices)
        entries = [
            {"num_chs": width, "reduction": stride, "module": f"backbone.stages.{index}"}
            for index, width, stride in zip(
                stages, backbone.arch.widths, backbone.stage_strides, strict=True
            )
        ]
        self.feature_info = FeatureInfo(entries, backbone.out_indices)
        for stage in backbone.stages[max(backbone.out_indices) + 1 :]:
            stage.requires_grad_(False)  # DDP would wait for their gradients.
        self.register_load_state_dict_pre_hook(_drop_classifier_weights)

    def forward(self, x: Tensor) -> list[Tensor]:
        return list(self.backbone(x))


def _drop_classifier_weights(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    for key in [key for key in state if key.startswith((f"{prefix}neck.", f"{prefix}head."))]:
        del state[key]


def _create_model(size: str, pretrained: bool, **options: Any) -> nn.Module:
    features = {"feature_cls": TimmMSCViTFeatures, "out_indices": (0, 1, 2, 3)}
    return build_model_with_cfg(
        TimmMSCViT, f"mscvit_{size}", pretrained, feature_cfg=features, arch=size, **options
    )


@register_model
def mscvit_t(pretrained: bool = False, **options: Any) -> nn.Module:
    """Create the published MSCViT-T."""
    return _create_model("t", pretrained, **options)


@register_model
def mscvit_xs(pretrained: bool = False, **options: Any) -> nn.Module:
    """Create the published MSCViT-XS."""
    return _create_model("xs", pretrained, **options)


@register_model
def mscvit_s(pretrained: bool = False, **options: Any) -> nn.Module:
    """Create the published MSCViT-S."""
    return _create_model("s", pretrained, **options)
