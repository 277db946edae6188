"""The rules that every part shares: ids, money, signatures, sealing and the wire. No I/O."""
