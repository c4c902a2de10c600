"""The network, the analytic model and the model file."""
