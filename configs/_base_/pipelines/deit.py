# The paper's preprocessing: DeiT's augmentation at 224 px. On a GPU, it is batched.
image_size = 224
data_preprocessor = dict(
    type="BatchPreprocessor",
    mean=[123.675, 116.28, 103.53],
    std=[58.395, 57.12, 57.375],
    to_rgb=True,
    erase_prob=0.25,
    batch_augments=dict(augments=[dict(type="Mixup", alpha=0.8), dict(type="CutMix", alpha=1.0)]),
)
train_dataloader = dict(
    batch_size=128,
    num_workers=8,
    persistent_workers=True,
    pin_memory=True,
    sampler=dict(type="RepeatAugSampler", num_repeats=3),
    dataset=dict(
        split="train",
        pipeline=[
            dict(type="LoadImage"),
            dict(type="RandomResizedCrop", scale=224, interpolation="bicubic", backend="pillow"),
            dict(type="RandomFlip", prob=0.5),
            dict(
                type="RandAugment",
                policies="timm_increasing",
                num_policies=2,
                magnitude_level=9,
                magnitude_std=0.5,
                hparams=dict(pad_val=[104, 116, 124], interpolation="bicubic"),  # The mean, as BGR.
            ),
            dict(type="PackInputs"),
        ],
    ),
)
val_dataloader = dict(
    batch_size=128,
    num_workers=8,
    persistent_workers=True,
    pin_memory=True,
    sampler=dict(type="DefaultSampler", shuffle=False),
    collate_fn=dict(type="default_collate"),
    dataset=dict(
        split="test",
        pipeline=[dict(type="LoadTestImage", resize=256, crop=224), dict(type="PackInputs")],
    ),
)
test_dataloader = val_dataloader
