_base_ = [
    "../_base_/models/mscvit-t.py",
    "../_base_/datasets/cifar100.py",
    "../_base_/schedules/deit.py",
]

model = dict(head=dict(num_classes=_base_.num_classes))
