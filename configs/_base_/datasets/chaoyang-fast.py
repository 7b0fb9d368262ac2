_base_ = "../pipelines/fast.py"

num_classes = 4
fast_steps = 7800
by_rule = dict(strength=0.699, weight_decay=0.403)
data_preprocessor = dict(strength=by_rule["strength"])
train_dataloader = dict(dataset=dict(type="ChaoyangImages", data_root="data/chaoyang"))
val_dataloader = train_dataloader
test_dataloader = train_dataloader
