"""Reading an EVM chain and sending to it. Import the module that you need: some are heavy."""
