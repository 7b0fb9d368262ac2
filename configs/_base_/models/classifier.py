model = dict(
    type="ImageClassifier",
    head=dict(
        type="BatchLinearHead",
        loss=dict(type="LabelSmoothLoss", label_smooth_val=0.1, mode="original"),
    ),
)
