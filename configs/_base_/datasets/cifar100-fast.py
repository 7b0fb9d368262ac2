_base_ = "../pipelines/fast-32px.py"

num_classes = 100
fast_steps = 4290
by_rule = dict(strength=0.221, weight_decay=0.219)
data_preprocessor = dict(strength=by_rule["strength"])
train_dataloader = dict(dataset=dict(type="Cifar100Images", data_root="data/cifar100"))
val_dataloader = train_dataloader
test_dataloader = train_dataloader
