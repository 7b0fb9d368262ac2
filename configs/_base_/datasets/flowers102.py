_base_ = "../pipelines/deit.py"

num_classes = 102
train_dataloader = dict(dataset=dict(type="Flowers102Images", data_root="data/Flowers102"))
val_dataloader = train_dataloader
test_dataloader = train_dataloader
