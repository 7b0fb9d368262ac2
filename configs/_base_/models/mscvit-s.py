_base_ = "mscvit-t.py"

model = dict(backbone=dict(arch="s"), neck=dict(in_channels=512))
