# Table 5, LFE and LMSSA.
_base_ = "../_base_/ablation.py"

model = dict(backbone=dict(cff=False))
