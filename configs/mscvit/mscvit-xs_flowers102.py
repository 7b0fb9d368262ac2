_base_ = [
    "../_base_/models/mscvit-xs.py",
    "../_base_/datasets/flowers102.py",
    "../_base_/schedules/deit.py",
]

model = dict(head=dict(num_classes=_base_.num_classes))
