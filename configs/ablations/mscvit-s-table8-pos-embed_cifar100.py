# Table 8, LFE and LMSSA with a learned position embedding. Without one, it is table5-lfe-lmssa.
_base_ = "../_base_/ablation.py"

model = dict(backbone=dict(cff=False, pos_embed_size=224))
