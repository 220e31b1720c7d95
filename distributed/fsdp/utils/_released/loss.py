from ..models.head import summed_cross_entropy
