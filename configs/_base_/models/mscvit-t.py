_base_ = "classifier.py"

model = dict(
    backbone=dict(type="MSCViT", arch="t", drop_path_rate=0.1),
    neck=dict(type="MSCViTNeck", in_channels=256),
    head=dict(in_channels=1280),
)
