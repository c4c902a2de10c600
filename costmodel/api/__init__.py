"""One function a command: each picks the reader, runner and model, and wires them up."""
