# For images with a native size of 32 px, which are evaluated without cropping.
_base_ = "fast.py"

image_size = 32
stem_stride = 1
data_preprocessor = dict(augment=dict(size=32))
train_dataloader = dict(batch_size=256)
val_dataloader = dict(
    dataset=dict(pipeline=[dict(type="LoadTestImage", resize=32, crop=32), dict(type="PackInputs")])
)
test_dataloader = val_dataloader
