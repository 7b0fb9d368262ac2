# The paper's schedule, which is DeiT's.
_base_ = "../runtime.py"

optim_wrapper = dict(
    type="MixedPrecisionWrapper",
    constructor="GroupedOptimConstructor",
    optimizer=dict(type="AdamW", lr=5e-4, weight_decay=0.05, fused=True),
)
# Warmup from lr=1e-6 for 5 of the 300 epochs, then cosine decay to 1e-5.
param_scheduler = dict(
    type="WarmupDecayLR", by_epoch=False, warmup=5 / 300, start=1e-6 / 5e-4, finish=1e-5 / 5e-4
)
train_cfg = dict(type="StepBudgetLoop", max_epochs=300, milestones=30)
auto_scale_lr = dict(base_batch_size=256)
