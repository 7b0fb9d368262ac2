# The fast recipe's classifier, neck and loss for a convolutional backbone.
_base_ = "classifier.py"

model = dict(
    type="MirrorClassifier",
    neck=dict(type="GlobalMaxPooling"),
    head=dict(loss=dict(label_smooth_val=0.2)),
)
