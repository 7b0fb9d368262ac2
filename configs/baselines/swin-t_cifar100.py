_base_ = [
    "../_base_/models/classifier.py",
    "../_base_/datasets/cifar100.py",
    "../_base_/schedules/deit.py",
]

model = dict(
    backbone=dict(
        type="SwinTransformer",
        arch="tiny",
        img_size=_base_.image_size,
        drop_path_rate=0.1,
        init_cfg=dict(type="TruncNormal", layer="Linear", std=0.02),
    ),
    neck=dict(type="GlobalAveragePooling"),
    head=dict(in_channels=768, num_classes=_base_.num_classes),
)
