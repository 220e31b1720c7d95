"""FSDP in pieces. Each file here needs only torch and safetensors, and works on any `nn.Module`."""
