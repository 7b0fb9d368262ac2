# The default config for a custom dataset, used by `mscvit train FOLDER`.
_base_ = [
    "../_base_/models/mscvit-t-fast.py",
    "../_base_/datasets/folder-fast.py",
    "../_base_/schedules/fast.py",
]

model = dict(
    backbone=dict(stem_stride=_base_.stem_stride, drop_path_rate=0.3),
    head=dict(num_classes=_base_.num_classes),
)
train_cfg = dict(max_steps=_base_.fast_steps)
optim_wrapper = dict(optimizer=dict(weight_decay=_base_.by_rule.weight_decay))
