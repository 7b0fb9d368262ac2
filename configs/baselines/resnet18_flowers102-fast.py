_base_ = [
    "../_base_/models/classifier.py",
    "../_base_/datasets/flowers102-fast.py",
    "../_base_/schedules/fast.py",
]

model = dict(
    backbone=dict(type="ResNet", depth=18, zero_init_residual=False),
    neck=dict(type="GlobalAveragePooling"),
    head=dict(in_channels=512, num_classes=_base_.num_classes),
)
train_dataloader = dict(batch_size=128)  # At 64, Muon takes nearly half of the step time.
train_cfg = dict(max_steps=1995)  # Roughly matches the training time of MSCViT-Lean's config.
by_rule = dict(strength=0.712, weight_decay=1.667)
data_preprocessor = dict(strength=by_rule["strength"])
optim_wrapper = dict(optimizer=dict(weight_decay=by_rule["weight_decay"]))
