"""What the commands share: options, output, and the compilation cache."""
