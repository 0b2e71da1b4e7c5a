- id: samedevice
  name: samedevice check
  description: Find what breaks a PyTorch job on several GPUs, without running it or importing torch.
  entry: samedevice check
  language: python
  types_or: [python, jupyter]
  require_serial: true  # one call, so that files are read together
