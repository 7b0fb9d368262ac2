Import:
  - mscvit/metafile.yml
  - ablations/metafile.yml
  - baselines/metafile.yml
