Collections:
  - Name: MSCViT ablations
    README: configs/README.md
    Paper:
      Title: "MSCViT: A Small-size ViT architecture with Multi-Scale Self-Attention Mechanism for Tiny Datasets"

Models:
  - Name: mscvit-s-paper-wording_cifar100
    In Collection: MSCViT ablations
    Config: ablations/mscvit-s-paper-wording_cifar100.py
    # mmpretrain's inference_model selects its inferencer by the task.
    Results: &task
      - {Task: Image Classification, Dataset: null, Metrics: null}
  - Name: mscvit-s-table5-all_cifar100
    In Collection: MSCViT ablations
    Config: ablations/mscvit-s-table5-all_cifar100.py
    Results: *task
  - Name: mscvit-s-table5-lfe-lmssa_cifar100
    In Collection: MSCViT ablations
    Config: ablations/mscvit-s-table5-lfe-lmssa_cifar100.py
    Results: *task
  - Name: mscvit-s-table5-lmssa-cff_cifar100
    In Collection: MSCViT ablations
    Config: ablations/mscvit-s-table5-lmssa-cff_cifar100.py
    Results: *task
  - Name: mscvit-s-table5-lmssa_cifar100
    In Collection: MSCViT ablations
    Config: ablations/mscvit-s-table5-lmssa_cifar100.py
    Results: *task
  - Name: mscvit-s-table5-none_cifar100
    In Collection: MSCViT ablations
    Config: ablations/mscvit-s-table5-none_cifar100.py
    Results: *task
  - Name: mscvit-s-table6-k3333_cifar100
    In Collection: MSCViT ablations
    Config: ablations/mscvit-s-table6-k3333_cifar100.py
    Results: *task
  - Name: mscvit-s-table6-k3355_cifar100
    In Collection: MSCViT ablations
    Config: ablations/mscvit-s-table6-k3355_cifar100.py
    Results: *task
  - Name: mscvit-s-table6-k5533_cifar100
    In Collection: MSCViT ablations
    Config: ablations/mscvit-s-table6-k5533_cifar100.py
    Results: *task
  - Name: mscvit-s-table6-k5555_cifar100
    In Collection: MSCViT ablations
    Config: ablations/mscvit-s-table6-k5555_cifar100.py
    Results: *task
  - Name: mscvit-s-table7-dense_cifar100
    In Collection: MSCViT ablations
    Config: ablations/mscvit-s-table7-dense_cifar100.py
    Results: *task
  - Name: mscvit-s-table8-pos-embed_cifar100
    In Collection: MSCViT ablations
    Config: ablations/mscvit-s-table8-pos-embed_cifar100.py
    Results: *task
  - Name: mscvit-t-no-cff_cifar100-fast
    In Collection: MSCViT ablations
    Config: ablations/mscvit-t-no-cff_cifar100-fast.py
    Results: *task
  - Name: mscvit-t-no-lfe_cifar100-fast
    In Collection: MSCViT ablations
    Config: ablations/mscvit-t-no-lfe_cifar100-fast.py
    Results: *task
  - Name: mscvit-t-no-lmssa_cifar100-fast
    In Collection: MSCViT ablations
    Config: ablations/mscvit-t-no-lmssa_cifar100-fast.py
    Results: *task
