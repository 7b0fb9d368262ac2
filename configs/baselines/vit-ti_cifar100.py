_base_ = [
    "../_base_/models/classifier.py",
    "../_base_/datasets/cifar100.py",
    "../_base_/schedules/deit.py",
]

model = dict(
    backbone=dict(
        type="VisionTransformer",
        arch="deit-tiny",
        img_size=_base_.image_size,
        patch_size=16,
        drop_path_rate=0.1,
        init_cfg=dict(type="TruncNormal", layer="Linear", std=0.02),
    ),
    head=dict(in_channels=192, num_classes=_base_.num_classes),
)
