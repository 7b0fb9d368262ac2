Collections:
  - Name: MSCViT baselines
    README: configs/README.md
    Paper:
      Title: "MSCViT: A Small-size ViT architecture with Multi-Scale Self-Attention Mechanism for Tiny Datasets"

Models:
  - Name: convit-ti_cifar100
    In Collection: MSCViT baselines
    Config: baselines/convit-ti_cifar100.py
    # mmpretrain's inference_model selects its inferencer by the task.
    Results: &task
      - {Task: Image Classification, Dataset: null, Metrics: null}
  - Name: levit-192_cifar100
    In Collection: MSCViT baselines
    Config: baselines/levit-192_cifar100.py
    Results: *task
  - Name: plain_folder
    In Collection: MSCViT baselines
    Config: _base_/templates/plain_folder.py
    Results: *task
  - Name: plain_cifar100-fast
    In Collection: MSCViT baselines
    Config: baselines/plain_cifar100-fast.py
    Results: *task
  - Name: plain_flowers102-fast
    In Collection: MSCViT baselines
    Config: baselines/plain_flowers102-fast.py
    Results: *task
  - Name: pvtv2-b0_cifar100
    In Collection: MSCViT baselines
    Config: baselines/pvtv2-b0_cifar100.py
    Results: *task
  - Name: resnet18_cifar100-fast
    In Collection: MSCViT baselines
    Config: baselines/resnet18_cifar100-fast.py
    Results: *task
  - Name: resnet18_cifar100
    In Collection: MSCViT baselines
    Config: baselines/resnet18_cifar100.py
    Results: *task
  - Name: resnet18_flowers102-fast
    In Collection: MSCViT baselines
    Config: baselines/resnet18_flowers102-fast.py
    Results: *task
  - Name: swin-t_cifar100
    In Collection: MSCViT baselines
    Config: baselines/swin-t_cifar100.py
    Results: *task
  - Name: van-b0_cifar100
    In Collection: MSCViT baselines
    Config: baselines/van-b0_cifar100.py
    Results: *task
  - Name: van-b1_cifar100
    In Collection: MSCViT baselines
    Config: baselines/van-b1_cifar100.py
    Results: *task
  - Name: vit-mini_cifar100-fast
    In Collection: MSCViT baselines
    Config: baselines/vit-mini_cifar100-fast.py
    Results: *task
  - Name: vit-s_cifar100
    In Collection: MSCViT baselines
    Config: baselines/vit-s_cifar100.py
    Results: *task
  - Name: vit-ti_cifar100
    In Collection: MSCViT baselines
    Config: baselines/vit-ti_cifar100.py
    Results: *task
