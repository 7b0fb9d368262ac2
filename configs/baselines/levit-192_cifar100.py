_base_ = [
    "../_base_/models/classifier.py",
    "../_base_/datasets/cifar100.py",
    "../_base_/schedules/deit.py",
]

model = dict(
    backbone=dict(
        type="PooledTimmBackbone",
        model_name="levit_192",
        img_size=_base_.image_size,
        drop_path_rate=0.1,
    ),
    head=dict(in_channels=384, num_classes=_base_.num_classes),
)
