_base_ = "lean-classifier.py"

model = dict(backbone=dict(type="PlainCNN", widths=(64, 256, 256)), head=dict(in_channels=256))
