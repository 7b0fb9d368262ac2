# Table 5, LMSSA alone.
_base_ = "../_base_/ablation.py"

model = dict(backbone=dict(lfe=None, cff=False))
