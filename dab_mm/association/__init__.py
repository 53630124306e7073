"""Giving each frame's detections the ids of their objects, without PyTorch or MMDetection."""
