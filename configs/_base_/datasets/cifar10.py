_base_ = "../pipelines/deit.py"

num_classes = 10
train_dataloader = dict(dataset=dict(type="Cifar10Images", data_root="data/cifar10"))
val_dataloader = train_dataloader
test_dataloader = train_dataloader
