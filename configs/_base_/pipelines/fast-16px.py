# For the digits dataset, whose images must not be flipped.
_base_ = "fast.py"

image_size = 16
stem_stride = 1
data_preprocessor = dict(augment=dict(size=16, flip=False))
train_dataloader = dict(batch_size=64)
val_dataloader = dict(
    dataset=dict(pipeline=[dict(type="LoadTestImage", resize=16, crop=16), dict(type="PackInputs")])
)
test_dataloader = val_dataloader
