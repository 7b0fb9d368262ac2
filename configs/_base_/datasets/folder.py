# A custom dataset, given by --data, with the paper's preprocessing.
_base_ = "../pipelines/deit.py"

num_classes = None
train_dataloader = dict(dataset=dict(type="OwnImages"))
val_dataloader = dict(dataset=dict(type="OwnImages", split="val", cache=True))
test_dataloader = val_dataloader
