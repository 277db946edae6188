# Keep a wallet in gas: when its native coin falls under `low`, bring it back to `target`.
name: wallet top-up
labels: [operations]
params:
  wallet:
  low: 0.05e18        # wei
  target: 0.2e18      # wei
  total: 1            # whole coins: the most that it will ever send
  duration: 30d
duration: $duration
reward: 0.05
runs: 20
fund:
  - {token: native, amount: $total}
when: balance($wallet) < $low and balance(account) > 0
calls:
  - to: $wallet
    data: 0x
    value: =min($target - balance($wallet), balance(account))
