# The entry of the model index, which takes from its checkpoint what the data determined.
_base_ = "../../baselines/plain_folder.py"

model = dict(type="TemplateClassifier")
