# Pay two people at nine in the morning on the first of each month, local time. Add a call for each
# further person. If one payment fails, nobody is paid, and the month stays due until the next.
name: payroll
labels: [payments]
params:
  token:
  total:              # whole tokens, for all the months together
  first:              # an address
  first_pay:          # each month, in atomic units: 4,000 USDC is 4000e6
  second:
  second_pay:
  timezone: UTC
  months: 12
  duration: 370d
duration: $duration
reward: 0.05
runs: $months
cron: "0 9 1 * *"
timezone: $timezone
fund:
  - {token: $token, amount: $total}
calls:
  - to: $token
    function: transfer(address,uint256)
    args: [$first, $first_pay]
  - to: $token
    function: transfer(address,uint256)
    args: [$second, $second_pay]
on_failure: retry
