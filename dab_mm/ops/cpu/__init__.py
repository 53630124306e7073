"""Every x86 kernel, with its threads and memory. Nothing here is imported before its first use."""
