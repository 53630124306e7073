"""Pictures of what the models find."""
