"""What happens before and after a network, without PyTorch, for checkpoints and exports alike."""
