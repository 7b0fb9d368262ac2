# The fast recipe's schedule. A config sets its length with train_cfg.max_steps.
_base_ = "../runtime.py"

optim_wrapper = dict(
    type="MixedPrecisionWrapper",
    constructor="GroupedOptimConstructor",
    decay_scales=False,
    lr_mults=(1, 0.3, 3),  # Muon's matrices, other weights, and biases and norms.
    # weight_decay=None selects the heuristic; a built-in dataset's base config sets the value.
    optimizer=dict(type="Muon", lr=1e-2, momentum=0.9, weight_decay=None, iterations=3),
)
param_scheduler = dict(type="WarmupDecayLR", by_epoch=False, warmup=0.08, decay=0.7, shape="linear")
train_cfg = dict(type="StepBudgetLoop", max_steps=None, milestones=6, trained_per_scored=20)
auto_scale_lr = dict(base_batch_size=128)
