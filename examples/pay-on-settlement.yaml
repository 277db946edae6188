# Pay someone when a compute job settles. If the job ends in any other way, the money comes back.
name: pay on settlement
labels: [payments]
params:
  job:                # the compute job's id
  payee:
  token:
  amount:             # whole tokens
  duration: 2d
duration: $duration
reward: 0.02
fund:
  - {token: $token, amount: $amount}
vars:
  held:
    read: $token
    function: balanceOf(address)(uint256)
    args: [=account]
when: job("$job").settled
stop_when: job("$job").cancelled
calls:
  - to: $token
    function: transfer(address,uint256)
    args: [$payee, =held]
