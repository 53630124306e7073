"""What a run needs to be trusted: safe saving, exact resuming, several processes."""
