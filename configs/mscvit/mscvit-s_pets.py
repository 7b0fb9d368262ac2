_base_ = [
    "../_base_/models/mscvit-s.py",
    "../_base_/datasets/pets.py",
    "../_base_/schedules/deit.py",
]

model = dict(head=dict(num_classes=_base_.num_classes))
