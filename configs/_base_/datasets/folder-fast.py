# A custom dataset, given by --data. The values that are None are derived from it.
_base_ = "../pipelines/fast.py"

num_classes = None
fast_steps = None
by_rule = dict(strength=None, weight_decay=None)
auto_image_size = True
# After evaluation, refit on the training and validation splits for this fraction of the steps.
all_images = 0.5
data_preprocessor = dict(augment=dict(keep_whole=0.25, sharp=True))
train_dataloader = dict(dataset=dict(type="OwnImages"))
val_dataloader = dict(
    dataset=dict(
        type="OwnImages",
        split="val",
        pipeline=[dict(type="LoadTestImage", size=(96, 96)), dict(type="PackInputs")],
    )
)
test_dataloader = val_dataloader
