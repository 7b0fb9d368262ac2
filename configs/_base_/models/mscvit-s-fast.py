_base_ = "mscvit-t-fast.py"

model = dict(backbone=dict(arch="lean-s"), head=dict(in_channels=512))
