"""Pictures of what the models find."""

EXPLANATIONS = "explanations"  # the folder for pictures of where a model looked
