_base_ = "../pipelines/deit.py"

num_classes = 200
train_dataloader = dict(dataset=dict(type="TinyImageNetImages", data_root="data/tiny-imagenet"))
val_dataloader = train_dataloader
test_dataloader = train_dataloader
