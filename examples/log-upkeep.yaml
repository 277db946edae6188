# Run a contract that was written for Chainlink Automation's log trigger, unmodified.
#
# If `performUpkeep` accepts only a forwarder, set that to the job's account, which `create` prints.
# The log's `index`, `txHash` and `blockHash` are stand-ins, good only for telling logs apart.
name: log upkeep
labels: [operations]
params:
  target:
  emitter:
  signature:          # such as Deposited(address indexed from, uint256 amount)
  check_data: 0x
  gas: 500000         # the upkeep's gas limit
  duration: 370d
duration: $duration
reward: {min: 0.05, max: 2, at_basefee: 0.05 gwei}
runs: unlimited
budget: 20
gas: $gas
event: {address: $emitter, signature: $signature}
upkeep: {target: $target, check_data: $check_data}
