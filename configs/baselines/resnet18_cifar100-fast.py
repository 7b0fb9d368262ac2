# The CIFAR stem, with MSCViT's feature map sizes of 16, 8, 4 and 2. The standard 32, 16, 8 and 4
# would allow only a third of the steps in the same time.
_base_ = [
    "../_base_/models/classifier.py",
    "../_base_/datasets/cifar100-fast.py",
    "../_base_/schedules/fast.py",
]

model = dict(
    backbone=dict(type="ResNet_CIFAR", depth=18, strides=(2, 2, 2, 2), zero_init_residual=False),
    neck=dict(type="GlobalAveragePooling"),
    head=dict(in_channels=512, num_classes=_base_.num_classes),
)
train_cfg = dict(max_steps=2145)  # Roughly matches the training time of MSCViT-Lean's config.
by_rule = dict(strength=0.118, weight_decay=0.309)
data_preprocessor = dict(strength=by_rule["strength"])
optim_wrapper = dict(optimizer=dict(weight_decay=by_rule["weight_decay"]))
