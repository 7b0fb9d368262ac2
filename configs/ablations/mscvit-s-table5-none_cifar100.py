# Table 5, no LFE, LMSSA or CFF. The paper does not specify this network; this config uses
# single-scale attention in each stage and a position embedding.
_base_ = "../_base_/ablation.py"

model = dict(backbone=dict(lfe=None, lmssa=False, cff=False, pos_embed_size=224))
