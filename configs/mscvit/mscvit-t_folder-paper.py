# The published network and the paper's recipe, for `--data FOLDER`.
_base_ = [
    "../_base_/models/mscvit-t.py",
    "../_base_/datasets/folder.py",
    "../_base_/schedules/deit.py",
]

model = dict(head=dict(num_classes=_base_.num_classes))
