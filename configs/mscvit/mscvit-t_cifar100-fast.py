_base_ = [
    "../_base_/models/mscvit-t-fast.py",
    "../_base_/datasets/cifar100-fast.py",
    "../_base_/schedules/fast.py",
]

# With 100 classes, twice the operations of lean-t for 10 epochs beat lean-t for 22.
model = dict(
    backbone=dict(stem_stride=_base_.stem_stride, widths=[32, 160, 320, 320]),
    head=dict(in_channels=320, num_classes=_base_.num_classes),
)
train_cfg = dict(max_steps=1950)
by_rule = dict(strength=0.103, weight_decay=0.324)
data_preprocessor = dict(strength=by_rule["strength"])
optim_wrapper = dict(optimizer=dict(weight_decay=by_rule["weight_decay"]))
