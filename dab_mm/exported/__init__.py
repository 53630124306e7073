"""Reading and running exported models, without PyTorch or MMDetection."""
