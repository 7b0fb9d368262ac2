custom_imports = dict(imports=["mscvit_mm"])
default_scope = "mmpretrain"
runner_type = "mmpretrain.MSCViTRunner"
randomness = dict(seed=0)
env_cfg = dict(mp_cfg=dict(mp_start_method="fork", opencv_num_threads=0))
default_hooks = dict(
    epochs=dict(type="EpochHook"),
    param_scheduler=dict(type="ParamSchedulerHook"),
    logger=dict(type="MonitorHook", interval=50),
    checkpoint=dict(type="SafeCheckpointHook", max_keep_ckpts=2),
    visualization=dict(type="PictureHook", enable=False),
)
visualizer = dict(type="UniversalVisualizer", vis_backends=[dict(type="LocalVisBackend")])

val_cfg = dict()
test_cfg = dict()
# 'gpu' gathers through the process group, also on CPUs; 'cpu' needs a shared file system.
val_evaluator = dict(type="BatchAccuracy", topk=(1, 5), collect_device="gpu")
test_evaluator = val_evaluator
