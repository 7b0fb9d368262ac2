_base_ = "../pipelines/fast.py"

num_classes = 37
fast_steps = 7800
by_rule = dict(strength=0.718, weight_decay=0.439)
data_preprocessor = dict(strength=by_rule["strength"])
train_dataloader = dict(dataset=dict(type="PetImages", data_root="data/pets"))
val_dataloader = train_dataloader
test_dataloader = train_dataloader
