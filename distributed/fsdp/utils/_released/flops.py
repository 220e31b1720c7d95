from ..models.flops import peak_flops, training_flops
