_base_ = [
    "../_base_/models/mscvit-xs.py",
    "../_base_/datasets/chaoyang.py",
    "../_base_/schedules/deit.py",
]

model = dict(head=dict(num_classes=_base_.num_classes))
val_evaluator = dict(topk=(1,))
test_evaluator = val_evaluator
