"""Labels as labelling tools write them: finding them in a folder, and reading YOLO's and VOC's."""
