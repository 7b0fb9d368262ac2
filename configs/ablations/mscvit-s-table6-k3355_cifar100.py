# Table 6, CFF kernels 3, 3, 5, 5, without LFE.
_base_ = "../_base_/ablation.py"

model = dict(backbone=dict(lfe=None, cff_kernels=(3, 3, 5, 5)))
