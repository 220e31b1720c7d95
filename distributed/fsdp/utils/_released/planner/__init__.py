from .advice import describe_memory
