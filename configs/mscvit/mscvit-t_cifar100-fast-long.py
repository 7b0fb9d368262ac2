# Intended for a single GPU, but not yet benchmarked on a GPU.
_base_ = "mscvit-t_cifar100-fast.py"

model = dict(
    backbone=dict(widths=[32, 96, 192, 256], depths=[1, 2, 3, 1], ffn_ratios=2),
    head=dict(in_channels=256),
)
by_rule = dict(_delete_=True, strength=0.523)
data_preprocessor = dict(
    strength=by_rule["strength"], augment=dict(rand_prob=0.9), erase_prob=0.45, mix_prob=0.9
)
train_dataloader = dict(batch_size=1024)
val_dataloader = dict(batch_size=1000)
optim_wrapper = dict(optimizer=dict(lr=6e-3, weight_decay=0.2, iterations=5))
train_cfg = dict(max_steps=8000)
auto_scale_lr = dict(base_batch_size=1024)
