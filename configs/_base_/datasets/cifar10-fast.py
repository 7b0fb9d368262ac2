_base_ = "../pipelines/fast-32px.py"

num_classes = 10
fast_steps = 1950
train_dataloader = dict(dataset=dict(type="Cifar10Images", data_root="data/cifar10"))
val_dataloader = train_dataloader
test_dataloader = train_dataloader
