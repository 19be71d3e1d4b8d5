"""From config.json and safetensors files to `Weights`."""
