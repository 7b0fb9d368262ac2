# The fast recipe's preprocessing for photos: cached decoding, batched augmentation, and
# progressive resizing up to 96 px.
image_size = 96
stem_stride = 2
data_preprocessor = dict(
    type="BatchPreprocessor",
    mean=[123.675, 116.28, 103.53],
    std=[58.395, 57.12, 57.375],
    to_rgb=True,
    augment=dict(size=96, min_area=0.2, shift=1 / 8, rotate=20, jitter=0.3, rand_prob=0.25),
    progressive=True,
    erase_prob=0.0,
    mix_prob=0.0,
    strength=None,  # None selects the heuristic; a built-in dataset's base config sets the value.
)
train_dataloader = dict(batched=True, batch_size=64, dataset=dict(split="train"))
val_dataloader = dict(
    batch_size=64,
    sampler=dict(type="DefaultSampler", shuffle=False),
    collate_fn=dict(type="default_collate"),
    dataset=dict(
        split="test",
        cache=True,
        pipeline=[dict(type="LoadTestImage", resize=110, crop=96), dict(type="PackInputs")],
    ),
)
test_dataloader = val_dataloader
