"""A seeded simulation of the whole system under faults. docs/internals/testing.md runs it.

Seeds alternate between the defaults, two endpoints with three relayer keys, and two node processes
on PostgreSQL and S3. A dozen faults strike each run, three at a time:

- RPC errors, delays, lost replies, narrow ranges, lagging nodes, and state ahead of headers
- Cut connections, before or after a request takes effect
- Reorgs of up to 9 blocks against 5 confirmations, a wiped mempool, a stolen nonce, an empty
  wallet, a fee spike and a halt
- Killed, frozen and absent processes, full disks, cut database sessions and bucket errors

Within 400 s of the last fault, all of this must hold:

- Every acknowledged job ended once, and each that could be served gave the right result and cost.
  Only a stopped or crashing worker may hand one back, and only a deep reorg may undo a cancel.
- Nothing was paid twice, nothing rejected is on chain, and all balances match the formulas.
- Every automation ran once for each time that it was due.
- Indexes equal a fresh sync, and outboxes, journals and the mempool are empty.
- No server exited by itself unless its disk was full.
- No log has a secret, an input or a traceback.

A failing seed keeps its folder, with each part's log and `faults.log`, and prints the command to
replay it. A seed does not fix keys or scheduling, so a race may take several replays.

It does not cover power cuts, reorgs of finalized blocks, PostgreSQL restarts, dishonest endpoints
or nodes, the gateway, outside values, load, or chain clients other than anvil.
"""
