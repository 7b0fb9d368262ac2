# The entry of the model index, which takes from its checkpoint what the data determined.
_base_ = "../../mscvit/mscvit-t_folder-paper.py"

model = dict(type="TemplateClassifier", mirror=False)
