_base_ = "../pipelines/fast-64px.py"

num_classes = 200
fast_steps = 7800
by_rule = dict(strength=0.301, weight_decay=0.115)
data_preprocessor = dict(strength=by_rule["strength"])
train_dataloader = dict(dataset=dict(type="TinyImageNetImages", data_root="data/tiny-imagenet"))
val_dataloader = train_dataloader
test_dataloader = train_dataloader
