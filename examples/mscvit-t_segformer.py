# Semantic segmentation with the published MSCViT-T under a SegFormer head, for mmsegmentation.
# The data is `images/{train,val}/NAME.png` and `masks/{train,val}/NAME.png` under `data_root`,
# and each pixel of a mask is a class index.
custom_imports = dict(imports=["mscvit_mm"])
default_scope = "mmseg"
randomness = dict(seed=0)

data_root = "data/segmentation"
classes = ("background", "object")
crop_size = (256, 256)
steps = 4000
norm_cfg = dict(type="BN")  # SyncBN on several GPUs.

model = dict(
    type="EncoderDecoder",
    data_preprocessor=dict(
        type="SegDataPreProcessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        size=crop_size,
    ),
    backbone=dict(
        type="mmpretrain.MSCViT",
        arch="t",
        out_indices=(0, 1, 2, 3),
        drop_path_rate=0.1,
        norm_cfg=norm_cfg,
        # To start from a classifier: dict(type="Pretrained", checkpoint="model.pth").
        init_cfg=dict(),
    ),
    decode_head=dict(
        type="SegformerHead",
        in_channels=[32, 64, 128, 256],  # The backbone's `channels`.
        in_index=[0, 1, 2, 3],
        channels=128,
        num_classes=len(classes),
        norm_cfg=norm_cfg,
    ),
    test_cfg=dict(mode="whole"),
)

loading = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")]
dataset = dict(
    type="BaseSegDataset", data_root=data_root, img_suffix=".png", metainfo=dict(classes=classes)
)
train_dataloader = dict(
    batch_size=8,
    sampler=dict(type="InfiniteSampler"),
    dataset=dict(
        **dataset,
        data_prefix=dict(img_path="images/train", seg_map_path="masks/train"),
        pipeline=[
            *loading,
            dict(type="RandomCrop", crop_size=crop_size),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackSegInputs"),
        ],
    ),
)
val_dataloader = dict(
    batch_size=1,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        **dataset,
        data_prefix=dict(img_path="images/val", seg_map_path="masks/val"),
        pipeline=[*loading, dict(type="PackSegInputs")],
    ),
)
test_dataloader = val_dataloader
val_evaluator = test_evaluator = dict(type="IoUMetric")

optim_wrapper = dict(optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.05))
param_scheduler = dict(type="PolyLR", by_epoch=False)
train_cfg = dict(type="IterBasedTrainLoop", max_iters=steps, val_interval=steps // 4)
val_cfg = test_cfg = dict()
log_processor = dict(by_epoch=False)
default_hooks = dict(
    logger=dict(type="LoggerHook", log_metric_by_epoch=False),
    checkpoint=dict(type="CheckpointHook", by_epoch=False, interval=steps // 4, max_keep_ckpts=1),
)
