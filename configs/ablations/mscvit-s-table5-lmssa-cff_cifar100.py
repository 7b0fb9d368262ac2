# Table 5, LMSSA and CFF: the same run as Table 6's best row.
_base_ = "../_base_/ablation.py"

model = dict(backbone=dict(lfe=None, cff_kernels=(5, 5, 3, 3)))
