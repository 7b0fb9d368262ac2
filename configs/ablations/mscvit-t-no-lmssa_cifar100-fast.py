_base_ = "../mscvit/mscvit-t_cifar100-fast.py"

model = dict(backbone=dict(lmssa=False))
