"""The rules that every part shares: ids, money, signatures, sealing and API bodies. No I/O."""
