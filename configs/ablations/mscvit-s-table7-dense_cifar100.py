# Table 7, "normal" attention: dense R x R convolutions.
_base_ = "../_base_/ablation.py"

model = dict(backbone=dict(dense_reduction=True))
