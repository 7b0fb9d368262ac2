_base_ = "mscvit-t-fast.py"

model = dict(backbone=dict(arch="lean-xs"), head=dict(in_channels=384))
