_base_ = [
    "../_base_/models/plain.py",
    "../_base_/datasets/flowers102-fast.py",
    "../_base_/schedules/fast.py",
]

model = dict(
    backbone=dict(stem_stride=_base_.stem_stride), head=dict(num_classes=_base_.num_classes)
)
train_cfg = dict(max_steps=8525)  # About the time that MSCViT-T's config takes.
by_rule = dict(strength=0.8, weight_decay=0.806)
data_preprocessor = dict(strength=by_rule["strength"])
optim_wrapper = dict(optimizer=dict(weight_decay=by_rule["weight_decay"]))
