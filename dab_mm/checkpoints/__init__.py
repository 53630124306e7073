"""Reading ours and others' checkpoints without running code from them, and writing ours."""
