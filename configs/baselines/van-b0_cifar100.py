_base_ = [
    "../_base_/models/classifier.py",
    "../_base_/datasets/cifar100.py",
    "../_base_/schedules/deit.py",
]

model = dict(
    backbone=dict(type="VAN", arch="tiny", drop_path_rate=0.1),
    neck=dict(type="GlobalAveragePooling"),
    head=dict(in_channels=256, num_classes=_base_.num_classes),
)
