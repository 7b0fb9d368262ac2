_base_ = [
    "../_base_/models/plain.py",
    "../_base_/datasets/cifar100-fast.py",
    "../_base_/schedules/fast.py",
]

model = dict(
    backbone=dict(stem_stride=_base_.stem_stride), head=dict(num_classes=_base_.num_classes)
)
train_cfg = dict(max_steps=5360)  # About the time that MSCViT-T's config takes.
by_rule = dict(strength=0.254, weight_decay=0.196)
data_preprocessor = dict(strength=by_rule["strength"])
optim_wrapper = dict(optimizer=dict(weight_decay=by_rule["weight_decay"]))
