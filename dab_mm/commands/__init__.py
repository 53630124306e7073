"""What each command does with files: finding inputs, placing outputs, showing progress."""
