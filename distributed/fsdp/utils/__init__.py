"""The mechanics that the training scripts share: the parts that fail silently when wrong."""
