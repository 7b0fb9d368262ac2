Collections:
  - Name: MSCViT
    README: configs/README.md
    Paper:
      Title: "MSCViT: A Small-size ViT architecture with Multi-Scale Self-Attention Mechanism for Tiny Datasets"

Models:
  - Name: mscvit-s_chaoyang-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-s_chaoyang-fast.py
    # mmpretrain's inference_model selects its inferencer by the task.
    Results: &task
      - {Task: Image Classification, Dataset: null, Metrics: null}
  - Name: mscvit-s_chaoyang
    In Collection: MSCViT
    Config: mscvit/mscvit-s_chaoyang.py
    Results: *task
  - Name: mscvit-s_cifar10-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-s_cifar10-fast.py
    Results: *task
  - Name: mscvit-s_cifar10
    In Collection: MSCViT
    Config: mscvit/mscvit-s_cifar10.py
    Results: *task
  - Name: mscvit-s_cifar100-fast-long
    In Collection: MSCViT
    Config: mscvit/mscvit-s_cifar100-fast-long.py
    Results: *task
  - Name: mscvit-s_cifar100-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-s_cifar100-fast.py
    Results: *task
  - Name: mscvit-s_cifar100
    In Collection: MSCViT
    Config: mscvit/mscvit-s_cifar100.py
    Results: *task
  - Name: mscvit-s_flowers102-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-s_flowers102-fast.py
    Results: *task
  - Name: mscvit-s_flowers102
    In Collection: MSCViT
    Config: mscvit/mscvit-s_flowers102.py
    Results: *task
  - Name: mscvit-s_pets-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-s_pets-fast.py
    Results: *task
  - Name: mscvit-s_pets
    In Collection: MSCViT
    Config: mscvit/mscvit-s_pets.py
    Results: *task
  - Name: mscvit-s_tiny-imagenet-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-s_tiny-imagenet-fast.py
    Results: *task
  - Name: mscvit-s_tiny-imagenet
    In Collection: MSCViT
    Config: mscvit/mscvit-s_tiny-imagenet.py
    Results: *task
  - Name: mscvit-t_chaoyang-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-t_chaoyang-fast.py
    Results: *task
  - Name: mscvit-t_chaoyang
    In Collection: MSCViT
    Config: mscvit/mscvit-t_chaoyang.py
    Results: *task
  - Name: mscvit-t_cifar10-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-t_cifar10-fast.py
    Results: *task
  - Name: mscvit-t_cifar10
    In Collection: MSCViT
    Config: mscvit/mscvit-t_cifar10.py
    Results: *task
  - Name: mscvit-t_cifar100-fast-long
    In Collection: MSCViT
    Config: mscvit/mscvit-t_cifar100-fast-long.py
    Results: *task
  - Name: mscvit-t_cifar100-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-t_cifar100-fast.py
    Results: *task
  - Name: mscvit-t_cifar100
    In Collection: MSCViT
    Config: mscvit/mscvit-t_cifar100.py
    Results: *task
  - Name: mscvit-t_digits
    In Collection: MSCViT
    Config: mscvit/mscvit-t_digits.py
    Results: *task
  - Name: mscvit-t_flowers102-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-t_flowers102-fast.py
    Results: *task
  - Name: mscvit-t_flowers102
    In Collection: MSCViT
    Config: mscvit/mscvit-t_flowers102.py
    Results: *task
  - Name: mscvit-t_folder
    In Collection: MSCViT
    Config: _base_/templates/mscvit-t_folder.py
    Results: *task
  - Name: mscvit-t_folder-paper
    In Collection: MSCViT
    Config: _base_/templates/mscvit-t_folder-paper.py
    Results: *task
  - Name: mscvit-t_pets-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-t_pets-fast.py
    Results: *task
  - Name: mscvit-t_pets
    In Collection: MSCViT
    Config: mscvit/mscvit-t_pets.py
    Results: *task
  - Name: mscvit-t_tiny-imagenet-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-t_tiny-imagenet-fast.py
    Results: *task
  - Name: mscvit-t_tiny-imagenet
    In Collection: MSCViT
    Config: mscvit/mscvit-t_tiny-imagenet.py
    Results: *task
  - Name: mscvit-xs_chaoyang-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-xs_chaoyang-fast.py
    Results: *task
  - Name: mscvit-xs_chaoyang
    In Collection: MSCViT
    Config: mscvit/mscvit-xs_chaoyang.py
    Results: *task
  - Name: mscvit-xs_cifar10-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-xs_cifar10-fast.py
    Results: *task
  - Name: mscvit-xs_cifar10
    In Collection: MSCViT
    Config: mscvit/mscvit-xs_cifar10.py
    Results: *task
  - Name: mscvit-xs_cifar100-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-xs_cifar100-fast.py
    Results: *task
  - Name: mscvit-xs_cifar100
    In Collection: MSCViT
    Config: mscvit/mscvit-xs_cifar100.py
    Results: *task
  - Name: mscvit-xs_flowers102-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-xs_flowers102-fast.py
    Results: *task
  - Name: mscvit-xs_flowers102
    In Collection: MSCViT
    Config: mscvit/mscvit-xs_flowers102.py
    Results: *task
  - Name: mscvit-xs_pets-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-xs_pets-fast.py
    Results: *task
  - Name: mscvit-xs_pets
    In Collection: MSCViT
    Config: mscvit/mscvit-xs_pets.py
    Results: *task
  - Name: mscvit-xs_tiny-imagenet-fast
    In Collection: MSCViT
    Config: mscvit/mscvit-xs_tiny-imagenet-fast.py
    Results: *task
  - Name: mscvit-xs_tiny-imagenet
    In Collection: MSCViT
    Config: mscvit/mscvit-xs_tiny-imagenet.py
    Results: *task
