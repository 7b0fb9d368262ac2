_base_ = "../pipelines/deit.py"

num_classes = 37
train_dataloader = dict(dataset=dict(type="PetImages", data_root="data/pets"))
val_dataloader = train_dataloader
test_dataloader = train_dataloader
