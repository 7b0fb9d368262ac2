_base_ = "../pipelines/fast-16px.py"

num_classes = 10
fast_steps = 220
by_rule = dict(strength=0.103, weight_decay=2.875)
data_preprocessor = dict(strength=by_rule["strength"])
train_dataloader = dict(dataset=dict(type="DigitImages"))
val_dataloader = train_dataloader
test_dataloader = train_dataloader
