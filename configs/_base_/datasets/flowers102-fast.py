_base_ = "../pipelines/fast.py"

num_classes = 102
fast_steps = 6820
by_rule = dict(strength=0.8, weight_decay=0.806)
data_preprocessor = dict(strength=by_rule["strength"])
train_dataloader = dict(dataset=dict(type="Flowers102Images", data_root="data/Flowers102"))
val_dataloader = train_dataloader
test_dataloader = train_dataloader
