_base_ = "mscvit-t.py"

model = dict(backbone=dict(arch="xs"), neck=dict(in_channels=384))
