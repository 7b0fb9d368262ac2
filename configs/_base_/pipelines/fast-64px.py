# For images with a native size of 64 px, which are evaluated without cropping.
_base_ = "fast.py"

image_size = 64
stem_stride = 2
data_preprocessor = dict(augment=dict(size=64))
train_dataloader = dict(batch_size=256)
val_dataloader = dict(
    dataset=dict(pipeline=[dict(type="LoadTestImage", resize=64, crop=64), dict(type="PackInputs")])
)
test_dataloader = val_dataloader
