# Table 5, LFE, LMSSA and CFF; also the lightweight row of Table 7.
_base_ = "../_base_/ablation.py"
