# DeiT-Ti's width at half its depth, which matches MSCViT-T's size.
_base_ = [
    "../_base_/models/classifier.py",
    "../_base_/datasets/cifar100-fast.py",
    "../_base_/schedules/fast.py",
]

model = dict(
    backbone=dict(
        type="VisionTransformer",
        arch=dict(embed_dims=192, num_layers=6, num_heads=3, feedforward_channels=768),
        img_size=_base_.image_size,
        patch_size=4,
        drop_path_rate=0.1,
        init_cfg=dict(type="TruncNormal", layer="Linear", std=0.02),
    ),
    head=dict(in_channels=192, num_classes=_base_.num_classes),
)
train_cfg = dict(max_steps=_base_.fast_steps)
optim_wrapper = dict(optimizer=dict(weight_decay=_base_.by_rule.weight_decay))
