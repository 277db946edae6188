"""The small languages inside a job file: literals, function signatures and expressions."""
