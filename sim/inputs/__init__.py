"""What users give to a run: names, sizes and tensors."""
