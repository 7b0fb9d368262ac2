# LFE and the stem as the paper describes them, not as the release implements them.
_base_ = "../_base_/ablation.py"

model = dict(backbone=dict(lfe="paper", stem_order="paper"))
