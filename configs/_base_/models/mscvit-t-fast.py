# MSCViT-Lean, which docs/training.md describes.
_base_ = "lean-classifier.py"

model = dict(
    backbone=dict(type="MSCViT", arch="lean-t", drop_path_rate=0.1), head=dict(in_channels=256)
)
