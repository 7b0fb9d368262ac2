# The ablations train MSCViT-S on CIFAR-100 for 200 epochs, including 5 of warmup.
_base_ = "../mscvit/mscvit-s_cifar100.py"

train_cfg = dict(max_epochs=200)
param_scheduler = dict(warmup=5 / 200)
